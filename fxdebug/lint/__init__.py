"""`lint=True`: mistakes that raise nothing, looked for in a job's first steps."""
