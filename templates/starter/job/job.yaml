# Try it on this machine:  hostprep job run job.yaml
# Relative paths start at this folder, which is copied to the nodes.
name: example
script: train.py
args: [--steps, "200", --save_steps, "20"]

# processes: auto     # on each node; auto is one for each GPU
# nodes: 1
# deepspeed: zero2    # zero1, zero2, zero3, zero2-offload, zero3-offload or a JSON file; leave out for DDP
# checkpoints: {every: auto, copy_to: /mnt/backup}
# env: {WANDB_PROJECT: example}
# secrets: [HF_TOKEN] # taken from your environment, and kept out of plans and logs
