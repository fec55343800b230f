# Every key is optional, and the defaults follow the machine: `hostprep plan` shows them, with reasons.
# `false` switches a section off. Inventory variables such as hostprep_kernel override a group or a host.

hosts: all                          # an Ansible pattern

packages:
  # install: [nvtop]

kernel:
  # sysctl: {vm.swappiness: 10}     # merged over the defaults; null leaves a setting alone
  # max_idle_latency_us: 99         # keeps CPUs out of deep sleep

storage:
  # scratch: {mount: /data}         # the empty NVMe disks as one volume; takes `apply --format`
  # shared: {mount: /shared, server: node1}   # one folder for all nodes, over NFS

network:
  # cluster_cidr: 10.0.0.0/24       # needed when the hosts share more than one private subnet

driver:
  # branch: 580                     # by default, a working driver stays
  # power_limit: 500                # watts for each GPU

training:
  # user: trainer
  # root: /data                     # holds datasets/, runs/, huggingface/ and jobs/

access:
  # firewall: {allow: [8888]}       # SSH and the peers are always let in

# monitoring: {allow_from: 10.0.0.5}  # exporters for your Prometheus
# jobs: [job/job.yaml]              # installed and started by apply
