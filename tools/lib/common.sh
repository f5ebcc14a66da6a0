# shellcheck shell=bash
#
# What every tool starts with: strict mode, messages, and a scratch directory
# that goes away however the tool ends.

set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# A calling make must not hand its goals' variables to the builds started here.
unset MAKEFLAGS MFLAGS MAKEOVERRIDES MAKELEVEL

# The servers may run as another user, who has to read what is staged for them.
umask 022

die()
{
	printf '%s: %s\n' "${0##*/}" "$1" >&2
	if (($# > 1)); then
		printf '%s\n' "${@:2}" >&2
	fi
	exit 1
}

# require_count NAME VALUE MAXIMUM
require_count()
{
	if [[ ! $2 =~ ^[1-9][0-9]{0,8}$ ]] || (($2 > $3)); then
		die "$1 must be a whole number from 1 to $3, not \"$2\""
	fi
}

# Runs a command, and shows its output only if it fails.
quietly()
{
	local output

	output=$("$@" 2>&1) || {
		printf '%s\n' "$output" >&2
		return 1
	}
}
