#!/bin/bash
# usage: capture.sh PAGEFERRY
# Prints what tshark makes of an rping without CRCs and one with them.
# It needs a network namespace to itself.
set -euo pipefail
# No lanes: they are not iWARP, and tshark would guess a protocol from their random ports.
run=("$1" run --device=soft --lanes=0 -- timeout 30 rping -a 127.0.0.1 -p 7174 -C 3 -S 1001 -V)
trap 'jobs -p | xargs -r kill' EXIT

ip link set lo up
dumpcap -q -i lo -w capture 2>log &
capturing=$!

# Returns once a packet to this closed port, and so every earlier one, is in the file.
mark() {
    until grep -qa "$1" capture 2>/dev/null; do
        kill -0 "$capturing" || { cat log >&2 && exit 1; }
        echo "$1" >/dev/udp/127.0.0.1/9
        sleep 0.05
    done
}

mark pageferry-start
for crc in 0 1; do
    export PAGEFERRY_CRC=$crc
    "${run[@]}" -s >&2 &
    until [[ $(ss -Hltn) ]]; do
        kill -0 $!
        sleep 0.02
    done
    # The capture decides: rping may fail on its way out, as it frees a channel that its thread still reads.
    "${run[@]}" -c >&2 || true
    wait $! || true
done
mark pageferry-end
kill "$capturing"
wait

# Those two protocols run on iWARP, and would claim rping's messages as their own.
tshark -r capture -V -Y tcp -o tcp.try_heuristic_first:TRUE -o tcp.reassemble_out_of_order:TRUE \
    --disable-protocol rpcordma --disable-protocol smb_direct
