# shellcheck shell=bash
#
# What every tool starts with: strict mode, messages and checks of its input.

set -euo pipefail
shopt -s inherit_errexit nullglob

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# What the tools leave for the user to read; git ignores it.
# shellcheck disable=SC2034
output=$checkout/output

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
	local said

	said=$("$@" 2>&1) || {
		printf '%s\n' "$said" >&2
		return 1
	}
}
