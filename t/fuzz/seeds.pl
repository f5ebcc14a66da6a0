# Writes a few valid inputs for each of the fuzzer's targets, under a directory.

use strict;
use warnings;

use File::Path qw(make_path);

sub row
{
	my (@values) = @_;

	return pack('n', scalar @values) . join '',
	  map { /^[nu]$/ ? $_ : pack('a N/a', 't', $_) } @values;
}

# The messages inside a transaction that has described table 1, with a key and one more column.
sub transaction
{
	my (@messages) = @_;
	my $table =
	  pack('a N Z* Z* a n (C Z* N N)2', 'R', 1, 's', 't', 'd', 2, 1, 'k', 23, 0, 0, 'v', 25, 0);

	return pack '(C/a)*', pack('a Q> Q> N', 'B', 7, 0, 1), $table, @messages,
	  pack('a C (Q>)3', 'C', 0, 7, 8, 0);
}

my %seeds = (
	pgoutput => [
		transaction(pack('a N a', 'I', 1, 'N') . row(1, 'one')) x 2,
		transaction(pack('a N a', 'U', 1, 'N') . row(1, 'u')),
		transaction(pack('a N a', 'U', 1, 'K') . row(1, 'n') . 'N' . row(2, 'u')),
		transaction(pack('a N a', 'D', 1, 'O') . row(1, 'one'), pack('a N C N', 'T', 1, 0, 1)),
	],
	pattern      => [ 'orders', ' Sales . * ', '"Odd ""Name"""', '(a|b)[0-9]+.t?{2}$' ],
	placeholders => [
		q{store = :external_id::int OR "a:name" IN (:name, ':node_group'); },
		qq{E'\\'' \n '\\\\' || \$x\$ :name \$x\$ /* /* ( */ */ -- )\n U&'\\0041' = :node_group},
	],
	array  => [ '{a,"b \"c\\\\",NULL}', "one\n\nNULL\n {,}" ],
	script => [
		<<~'END'
		\restrict key
		SET default_tablespace = '';
		SET default_table_access_method = heap;
		-- TOC entry 5 (class 1255 OID 16384)
		-- Dependencies: 3 4
		-- Name: f(); Type: FUNCTION; Schema: public; Owner: alice
		CREATE FUNCTION f() RETURNS text AS $_$ SELECT ';' $_$;
		ALTER FUNCTION f() OWNER TO "alice";
		END
	]);

for my $target (keys %seeds)
{
	make_path("$ARGV[0]/$target");
	while (my ($number, $seed) = each @{ $seeds{$target} })
	{
		open my $file, '>', "$ARGV[0]/$target/$number" or die "cannot write a seed: $!\n";
		print {$file} $seed;
		close $file or die "cannot write a seed: $!\n";
	}
}
