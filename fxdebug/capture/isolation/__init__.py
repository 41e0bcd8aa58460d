"""Running code a second time so that nothing outside it can tell: not the job's logs, its files or its threads."""
