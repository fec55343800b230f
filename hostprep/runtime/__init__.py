"""What runs inside the job's own Python environment.

The supervisor copies it there under another name, with `protocol`, `atomic` and `errors`. It may import
nothing else of hostprep, and only in the form `from hostprep... import`.
"""
