# What the nodes need besides, to run Firecracker. ./cluster adds it where the host can.

x-node: &node
  environment:
    COPPICE_NODE__HYPERVISOR: firecracker
  devices: [/dev/kvm]
  # The jailer makes a cgroup for each VM.
  cgroup: host
  volumes: ["/sys/fs/cgroup:/sys/fs/cgroup"]
  # Docker's filter forbids the jailer's pivot_root. Firecracker brings a stricter one.
  security_opt: [seccomp=unconfined]

services:
  node-1: *node
  node-2: *node
