"""The runtime: what runs inside the job's own Python environment.

The supervisor copies this package there under another name, so its imports are relative and it needs
nothing else of hostprep.
"""
