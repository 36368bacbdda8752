#!/bin/sh
# The first process of a virtual machine. Its output goes to the second serial port.
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
exec > /dev/ttyS1 2>&1
(
    set -e
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    for module in /modules/*; do
        insmod "$module"
    done
    echo "Linux $(uname -r)"
    export PATH=/usr/bin:/bin CONSUL_REDIRECT_BIN=/usr/bin/consul-redirect
    scenarios --test-threads=1 "$LAB_FILTER"
)
echo "exit status $?"
# This waits until the port has sent everything.
stty -F /dev/ttyS1 sane
poweroff -f
