# The first process of a node, in its new namespaces. Takes the node's name.
hostname "$1"

# The machine's cgroup trees go with its /sys. A new cgroup2 mount shows only the node's subtree.
while read -r _ path kind _; do
    case $kind in cgroup | cgroup2) umount --lazy "$path" ;; esac
done <<< "$(tac /proc/self/mounts)"
umount --lazy /sys
mount -t sysfs sysfs /sys
mount -o remount,bind,ro /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup

for path in /run /var/lib /var/log; do
    mount -t tmpfs -o mode=755 tmpfs $path
done

# Puts a plain file with a value over a path.
cover() {
    local file
    file=$(mktemp -p /run)
    echo "$2" > "$file"
    mount --bind "$file" "$1"
}

if [ -e /etc/machine-id ]; then
    cover /etc/machine-id "$(tr -d - < /proc/sys/kernel/random/uuid)"
fi

# Outside `net`, sysctls are the whole machine's. The kubelet sets these unless it finds them so.
for path in /proc/sys/*; do
    [ "$path" = /proc/sys/net ] || mount --bind -o ro "$path" "$path"
done
cover /proc/sys/vm/overcommit_memory 1
cover /proc/sys/vm/panic_on_oom 0
cover /proc/sys/kernel/panic 10
cover /proc/sys/kernel/panic_on_oops 1
cover /proc/sys/kernel/keys/root_maxkeys 1000000
cover /proc/sys/kernel/keys/root_maxbytes 25000000

mount --make-rshared /
echo booted

# While it waits, the shell reaps the orphans that it inherits.
sleep infinity &
wait
