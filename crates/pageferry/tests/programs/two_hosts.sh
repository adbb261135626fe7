#!/bin/sh
# Usage: two_hosts.sh SERVER CLIENT, as root of a new network namespace, which becomes 192.0.2.1.
# The client runs at 192.0.2.2 in another, once the server listens on port 47592.
set -eu
PATH=$PATH:/usr/sbin
ip link set lo up
# shellcheck disable=SC2016 # the inner shell expands it
unshare --net sh -ec '
    ip link add near type veth peer name far netns "$1"
    ip address add 192.0.2.2/24 dev near
    ip link set lo up
    ip link set near up
    until grep -q ":B9E8 0*:0000 0A" "/proc/$1/net/tcp" "/proc/$1/net/tcp6"; do
        kill -0 "$1"
        sleep 0.02
    done
    eval "$2"' sh $$ "$2" &
until ip address add 192.0.2.1/24 dev far 2>/dev/null; do
    kill -0 $!
    sleep 0.02
done
ip link set far up
eval "$1"
wait $!
