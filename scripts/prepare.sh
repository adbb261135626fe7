#!/bin/bash
# Sourced, from the top of the checkout, by the scripts that need tools installed.

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        echo "This needs root, and there is no sudo. As root, run: $*" >&2
        return 1
    fi
}

apt_update() {
    # One unreachable source need not stop us; a package that is really missing will.
    [[ ${apt_is_updated-} ]] || as_root apt-get update -q || true
    apt_is_updated=yes
}

apt_install() {
    echo "Installing $*" >&2
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "$@"
}

is_new_enough_rust() {
    local needed
    needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    [[ $1 == [0-9]* ]] && printf '%s\n' "$needed" "$1" | sort --check=quiet --version-sort
}

# Puts the first Rust that is new enough on the path: the user's own, rustup's or Debian's.
find_rust() {
    local folder version
    for folder in "" "${CARGO_HOME:-$HOME/.cargo}/bin/" /usr/bin/; do
        version=$("${folder}rustc" --version 2>/dev/null | cut -d' ' -f2) || continue
        if is_new_enough_rust "$version" && command -v "${folder}cargo" >/dev/null; then
            PATH=${folder:+$folder:}$PATH
            return
        fi
    done
    return 1
}

install_rust() {
    local suffix
    if ! command -v rustup >/dev/null; then
        apt_update
        # Debian keeps a recent Rust for its web browsers, under other names.
        for suffix in "" -web; do
            if is_new_enough_rust "$(LC_ALL=C apt-cache policy "rustc$suffix" | sed -n 's/ *Candidate: //p')"; then
                apt_install "rustc$suffix" "cargo$suffix"
                return
            fi
        done
        apt_install rustup
    fi
    rustup toolchain install stable --profile minimal --no-self-update
    export RUSTUP_TOOLCHAIN=stable
}

# prepare GROUP...: installs Rust, and the packages that scripts/packages.txt lists for these groups, if missing.
prepare() {
    local group package missing=()
    while read -r group package; do
        if [[ " $* " == *" $group "* && $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
            missing+=("$package")
        fi
    done <scripts/packages.txt

    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian, so install your system's equivalents of: ${missing[*]}" >&2
    else
        ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
        find_rust || install_rust
    fi
    if ! find_rust; then
        echo "Install Rust from https://rustup.rs; Cargo.toml says $(grep ^rust-version Cargo.toml)" >&2
        return 1
    fi
}
