"""The ways in: `checked`, `watch`, `record`, and the patches to torch that they need."""
