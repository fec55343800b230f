"""Lightning's Trainer. It has two import names, so nothing here imports it: `package` is the one in use."""
