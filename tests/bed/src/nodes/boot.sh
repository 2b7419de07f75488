#!/bin/sh
# Starts one node in new namespaces, on its folder. Killing the node's first process is a power cut.
#   boot.sh FOLDER NAME NETWORK_NAMESPACE
set -eu
folder=$1 name=$2 network=$3

case ${4:-} in
"")
    exec nsenter --net="/run/netns/$network" \
        unshare --mount --pid --uts --ipc --fork --kill-child --mount-proc "$0" "$@" first
    ;;
first)
    # Each hierarchy gets a child of the run's own cgroup, which becomes the root of the node's cgroup namespace.
    while read -r hierarchy parent _; do
        cgroup="$parent/$network"
        mkdir -p "$cgroup"
        if [ "$hierarchy" = cpuset ]; then
            cat "$parent/cpuset.cpus" >"$cgroup/cpuset.cpus"
            cat "$parent/cpuset.mems" >"$cgroup/cpuset.mems"
        fi
        if [ -d "$cgroup/init" ]; then find "$cgroup" -depth -type d -delete && mkdir "$cgroup"; fi
        echo $$ >"$cgroup/cgroup.procs"
    done <"$TESTBED_NODES/cgroups"
    exec unshare --cgroup "$0" "$folder" "$name" "$network" inside
    ;;
esac

hostname "$name"
mount -t sysfs sysfs /sys
if grep -q '^unified ' "$TESTBED_NODES/cgroups"; then
    # Only a cgroup without processes can hand its controllers down.
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir -p /sys/fs/cgroup/init
    echo 1 >/sys/fs/cgroup/init/cgroup.procs
    sed 's/[a-z_]\{1,\}/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
else
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r hierarchy _ controllers; do
        mkdir "/sys/fs/cgroup/$hierarchy"
        mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$hierarchy"
    done <"$TESTBED_NODES/cgroups"
fi

mkdir -p "$folder/lib" "$folder/log"
mount --bind "$folder/lib" /var/lib
mount --bind "$folder/log" /var/log
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /opt

# The kubelet would set these for the whole machine. It finds the values that it wants in plain files instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000 \
    "kernel/random/boot_id=$(cat /proc/sys/kernel/random/uuid)"; do
    file=$(mktemp /run/sysctl.XXXXXX)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /
echo 1 >/proc/sys/net/ipv4/ip_forward

containerd --config "$folder/containerd.toml" &
until ctr version >/dev/null 2>&1; do sleep 0.1; done
if [ ! -e "$folder/has-images" ]; then
    for image in "$TESTBED_NODES"/images/*.tar; do
        ctr -n k8s.io images import "$image"
    done
    ctr -n k8s.io images tag registry.example.com/daemonset-scale:0.1.0 registry.example.com/daemonset-scale:next
    touch "$folder/has-images"
    sync -f "$folder"
fi
"$KUBELET" --config "$folder/kubelet.json" --kubeconfig "$KUBECONFIG" --node-ip "$NODE_IP" --node-labels "$NODE_LABELS" &
wait
