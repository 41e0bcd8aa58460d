"""The benchmarks behind docs/performance.md. Every figure is a ratio within one run."""
