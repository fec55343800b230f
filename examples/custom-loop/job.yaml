# hostprep job run examples/custom-loop/job.yaml
name: custom-loop
script: train.py
args: [--steps, "300"]
requirements: [torch, accelerate]
checkpoints: {every: auto}
