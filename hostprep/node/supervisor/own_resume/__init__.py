"""A script that resumes through an option of its own: `resume: {checkpoints, args}`."""
