# shellcheck shell=bash
#
# Build the extension and stage it in a private copy of a PostgreSQL
# installation.  Nothing is written to the installation itself.

: "${checkout:?common.sh comes first}"

# find_postgres [OLDEST]
#
# Sets pg_config and pg_major, from PG_CONFIG or else the PATH.  By default, the version must be one
# that the extension runs on.
# shellcheck disable=SC2120
find_postgres()
{
	local version oldest=${1-14}

	pg_config=$(command -v "${PG_CONFIG:-pg_config}") ||
		die "cannot find ${PG_CONFIG:-pg_config}" \
			"Set PG_CONFIG to the pg_config of PostgreSQL $oldest or later."
	pg_config=$(realpath -s "$pg_config")

	# A sandbox on the PATH has no headers.  It stands for what it was made from.
	if [[ -f ${pg_config%/bin/pg_config}/built-with ]]; then
		pg_config=$(<"${pg_config%/bin/pg_config}/built-with")
	fi
	version=$("$pg_config" --version)
	[[ $version =~ ^PostgreSQL\ ([0-9]+) ]] || die "$pg_config is not a pg_config"
	pg_major=${BASH_REMATCH[1]}
	((pg_major >= oldest)) ||
		die "$version is too old" "Set PG_CONFIG to the pg_config of PostgreSQL $oldest or later."
}

# Sets build_dir and make_options.  Each installation and each value of COPT
# has a directory of its own under build/, which links to the sources, so
# changing between them needs no "make clean".
prepare_build()
{
	local checksum compiler flags flag usable=()

	checksum=$({ "$pg_config"; echo "${CC-} ${COPT-}"; } | cksum | cut -d' ' -f1)
	build_dir=$checkout/build/$pg_major-$checksum
	make_options=(-s -C "$build_dir" "PG_CONFIG=$pg_config")
	mkdir -p "$build_dir"

	# conda-forge records a compiler that it does not install, that compiler's
	# warning options, and a header that only its own C library has.
	read -r compiler _ < <("$pg_config" --cc)
	if ! command -v "$compiler" >/dev/null; then
		read -ra flags < <("$pg_config" --cflags)
		for flag in "${flags[@]}"; do
			if [[ $flag != -W* ]] || "${CC:-gcc}" "$flag" -E -x c /dev/null &>/dev/null; then
				usable+=("$flag")
			fi
		done
		mkdir -p "$build_dir/include"
		echo '#include <locale.h>' >"$build_dir/include/xlocale.h"
		make_options+=("CC=${CC:-gcc}" "CFLAGS=${usable[*]} -isystem include ${COPT-}")
	elif [[ -n ${CC-} ]]; then
		make_options+=("CC=$CC")
	fi
}

# Builds what has changed, then makes the given goals.
build()
{
	prepare_build
	(
		flock 9
		cd "$checkout"
		find "$build_dir" -type l -delete
		find Makefile pg_tandem.control src updates -type f ! -name '*.o' | while read -r file; do
			link=$build_dir/$file
			[[ -d ${link%/*} ]] || mkdir -p "${link%/*}"
			ln -s "$checkout/$file" "$link"
		done
		make "${make_options[@]}" -j"$(nproc)" "$@"
	) 9>"$build_dir/lock" >&2 || die "the build failed"
}

# PostgreSQL finds its share and library directories relative to its own
# executable, so real copies of the programs that start a server, among links
# to everything else, are a working installation.  DIR/bin leads to it.
copy_installation()
{
	local root=$1/install option directory program bindir

	bindir=$("$pg_config" --bindir)
	[[ -x $bindir/postgres ]] || die "there is no PostgreSQL server in $bindir"
	for option in --bindir --pkglibdir --sharedir; do
		directory=$("$pg_config" "$option")
		mkdir -p "$root$directory"
		cp -rsf "$directory/." "$root$directory/"
	done
	for program in postgres initdb pg_ctl pg_config; do
		cp --remove-destination "$bindir/$program" "$root$bindir/"
	done
	is_private "$root" || rewrite_paths "$root" "$root$bindir"/{postgres,initdb,pg_config}
	is_private "$root" || die "cannot make a private copy of the installation in $bindir"
	ln -s "install$bindir" "$1/bin"
}

is_private()
{
	[[ $("$1$("$pg_config" --bindir)/pg_config" --sharedir) == "$1"/* ]]
}

# rewrite_paths ROOT PROGRAM...
#
# conda-forge's programs do not look relative to themselves.  conda writes its
# prefix into them as it installs, in strings padded with zero bytes for that
# purpose, and we do the same to our copies.
rewrite_paths()
{
	local option

	for option in --pkglibdir --sharedir; do
		ROOT=$1 DIRECTORY=$("$pg_config" "$option") perl -0777 -pi -e \
			'my $room = length $ENV{ROOT};
			 s/\0(\Q$ENV{DIRECTORY}\E)\0{$room}(?=\0)/\0$ENV{ROOT}$1/g' \
				"${@:2}"
	done
}

# stage DIR: makes the private installation if need be, and installs into it.
stage()
{
	[[ -e $1/bin ]] || copy_installation "$1"
	build install "DESTDIR=$1/install"
}
