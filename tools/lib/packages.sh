# shellcheck shell=bash
#
# Install the Debian or Ubuntu packages that a tool lacks.  A package is wanted
# only if what it provides is missing, so a machine that has everything, from
# whatever origin, is left alone.

: "${checkout:?common.sh comes first}"

missing_packages=()
package_lists_are_fresh=false

# want PACKAGE CHECK...: notes PACKAGE as missing if the command CHECK fails.
want()
{
	"${@:2}" &>/dev/null || missing_packages+=("$1")
}

# want_program PROGRAM [PACKAGE]
want_program()
{
	want "${2:-$1}" command -v "$1"
}

has_header()
{
	echo "#include <$1>" | "${CC:-gcc}" -E -x c -
}

apt_get()
{
	local as_root=()

	command -v apt-get >/dev/null ||
		die "cannot install packages without apt-get" \
			"Install them, or what your system has in their place, and try again."
	if ((EUID != 0)); then
		command -v sudo >/dev/null ||
			die "cannot install packages without root or sudo" "Have them installed, and try again."
		as_root=(sudo)
	fi
	quietly "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -y \
		-o DPkg::Lock::Timeout=120 "$@" ||
		die "apt-get $1 failed"
}

refresh_package_lists()
{
	$package_lists_are_fresh || apt_get update
	package_lists_are_fresh=true
}

install_missing()
{
	((${#missing_packages[@]} > 0)) || return 0
	echo "Installing packages: ${missing_packages[*]}"
	refresh_package_lists
	apt_get install --no-install-recommends "${missing_packages[@]}"
	missing_packages=()
}

# Sets debian_major to the version of the packaged PostgreSQL that we are to
# use, be it installed or not, or to nothing if we are to use another build.
choose_debian_major()
{
	local bindir

	debian_major=
	if bindir=$("${PG_CONFIG:-pg_config}" --bindir 2>/dev/null); then
		if [[ $bindir =~ ^/usr/lib/postgresql/([0-9]+)/bin$ ]]; then
			debian_major=${BASH_REMATCH[1]}
		fi
	elif [[ -z ${PG_CONFIG-} ]]; then
		echo "PostgreSQL 14 or later is needed, with its server headers; looking for its packages."
		refresh_package_lists
		debian_major=$(LC_ALL=C apt-cache depends postgresql |
			sed -n 's/^ *Depends: postgresql-\([0-9]*\)$/\1/p')
		((${debian_major:-0} >= 14)) ||
			die "this system does not package PostgreSQL 14 or later" \
				"Install one, and set PG_CONFIG to its pg_config."
	fi
}

want_build()
{
	choose_debian_major
	want_program make
	want_program "${CC:-gcc}" gcc
	want libc6-dev has_header stdio.h
	want libxxhash-dev has_header xxhash.h
	if [[ -n $debian_major ]]; then
		want "postgresql-server-dev-$debian_major" \
			test -f "/usr/include/postgresql/$debian_major/server/postgres.h"
	fi
}

want_server()
{
	want_build
	if [[ -n $debian_major ]]; then
		want "postgresql-$debian_major" test -x "/usr/lib/postgresql/$debian_major/bin/postgres"
	fi
}
