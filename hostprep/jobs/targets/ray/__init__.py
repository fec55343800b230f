"""`job export`: the job description that the unit uses, rendered for Ray."""
