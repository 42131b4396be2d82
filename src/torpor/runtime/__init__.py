"""What isolates a guest.

base, registry              the interface, and the list of its implementations
gvisor/, microvm/           the two runtimes; `enclosed` has what they share
enclosure, launcher         the private namespaces around a runtime, and the script that makes them
cgroups, process_stats      limits on CPU and memory, and readings of them
supervisor, seccomp         intercept gVisor's writes to volumes, for `quota` and `owners`
shares                      what sets a person's own folder apart from a volume
id_maps                     the unprivileged ids that gVisor gets under a root daemon
signals                     keeps a runtime's processes alive through a shutdown's signals
disk_writes, host_disk      whether a guest's disk has changed, and whether the host's is full
children, netns             run host commands, plainly or with every connection redirected to the daemon
"""
