# Test that a fresh copy, ours or pg_dump's, shows no difference.  With PEER_CONFIG, the same is
# tested from the older version to the newer.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Definitions qw(schema_rows no_difference repair_schema dump_and_restore);
use TandemTest::Jobs        qw(new_target copy_to);
use TandemTest::Peer        qw(peer_is_old);

my $own = new_cluster('own', autovacuum => 'off');
my @pairs = ([ $own, $own ]);
my @clusters = ($own);

if ($ENV{TANDEM_PEER} && !peer_is_old())
{
	push @clusters, new_cluster('peer', initdb => [], install_path => $ENV{TANDEM_PEER});
	push @pairs, [ sort { $a->pg_version->major <=> $b->pg_version->major } @clusters ];
}
new_database($_, 'postgres')->query('CREATE ROLE ann; CREATE ROLE bob; CREATE ROLE "odd ""role"')
  for @clusters;

my $host = new_database($own, 'host');
$host->query('CREATE EXTENSION pg_tandem');

my $pagila = TandemTest::Database::pagila_directory() . '/pagila-schema.sql';
my %scripts = (
	cases => [ map { "t/cases/$_.sql" } case_names() ],
	(map { $_ => ["t/schema/data/$_.sql"] } qw(families kinds printing)),
	-e $pagila ? (pagila => [$pagila]) : ());
my %databases;
for my $pair (@pairs)
{
	my ($old, $new) = @$pair;
	my $versions = join '_', map { $_->pg_version->major } @$pair;

	$versions .= '_peer' if $old != $new;
	for my $schema (sort keys %scripts)
	{
		my $source = new_target($host, $old, "${schema}_$versions");
		my ($copied, $restored) =
		  map { new_target($host, $new, "${schema}_${versions}_$_") } qw(copied restored);
		my $from = 'source => ' . literal($source->name);

		$source->run_files(@{ $scripts{$schema} });
		copy_to($host, $copied, $from);
		dump_and_restore($source, $restored);
		no_difference($host, $_, $_->name . ' is like its source', $from) for $copied, $restored;
		no_difference(
			$host, $copied,
			'... and like the other copy',
			'source => ' . literal($restored->name));
		is(repair_schema($host, $restored, $from, 'drop_extra => true'),
			'', '... and a repair does nothing');
		$databases{$schema} //= [ $source, $copied, $from ];
	}
}

# Texts that differ are parsed by the target or, if that cannot create temporary objects, by the
# source.
my ($source, $copied, $from) = @{ $databases{printing} };
my $reader = $copied->with(user => 'ann');

$host->query('ALTER ROLE ann LOGIN; GRANT pg_read_all_data TO ann');
$host->add_node(reader => $reader)->add_node(source_reader => $source->with(user => 'ann'));
$copied->query('REVOKE TEMPORARY ON DATABASE ' . $copied->name . ' FROM PUBLIC');

my $compare =
  q{SELECT kind, object FROM tandem.compare_schema('reader', source => 'source_reader')};
is($host->query($compare), '', 'the source parses if the target cannot');
$source->query('REVOKE TEMPORARY ON DATABASE ' . $source->name . ' FROM PUBLIC');
like($host->query($compare), qr/^changed\|printing.nested$/m, 'if neither can, rare texts differ');
unlike($host->query($compare), qr/item_v_check|item_n_check|one_table/, '... but no common ones');

$copied->query(<<'SQL');
SET search_path = printing;
ALTER TABLE item DROP CONSTRAINT item_n_check,
  ADD CONSTRAINT item_n_check CHECK (n >= 1 AND (n <= 9 OR n <> 5)),
  ALTER tags SET DEFAULT ARRAY['a', 'b']::varchar(1)[], ALTER t SET DEFAULT E'back\\slash ';
CREATE OR REPLACE VIEW ordered AS
  SELECT v AS n, n AS v FROM item ORDER BY n, 1 FETCH FIRST 2 ROWS WITH TIES;
SQL
is(schema_rows($host, $copied, $from) . "\n", <<'ROWS', 'texts that are only nearly alike differ');
changed constraint printing.item.item_n_check
changed column printing.item.t
changed column printing.item.tags
changed view printing.ordered
ROWS

# A part of the database
my $parts = 0;
for my $arguments (
	q{tables => '{printing.item}'},
	q{tables => '{printing.leaf, printing.younger}'},
	q{exclude => '{printing.log}'},
	q{tables => '{printing.*}', exclude => '{printing.ring*}', owners => false})
{
	my $target = new_target($host, $own, 'part_' . ++$parts);

	copy_to($host, $target, $from, $arguments);
	no_difference($host, $target, "a copy with $arguments", $from, $arguments);
	like(schema_rows($host, $target, $from), qr/^missing table/m, '... lacks the other tables');
}

# Settings and encodings change how a node prints.
my $odd = new_database($own, 'odd', q{ENCODING 'LATIN1' TEMPLATE template0});
$host->add_node(odd => $odd);
$source->query(
	qq{CREATE TABLE U&"caf\\00e9" (a text DEFAULT U&'\\00fc'); CREATE EXTENSION pg_tandem});
dump_and_restore($source, $odd);
$odd->query("ALTER DATABASE odd SET $_")
  for 'search_path = printing', q{DateStyle = 'SQL, DMY'}, 'IntervalStyle = sql_standard',
  q{TimeZone = 'Asia/Kolkata'}, 'extra_float_digits = -5', 'bytea_output = escape',
  'standard_conforming_strings = off', 'quote_all_identifiers = on', 'transform_null_equals = on',
  'array_nulls = off', 'default_transaction_read_only = on';
no_difference($host, $odd, 'odd settings and another encoding make no difference', $from);
no_difference($host, $source, '... nor on the source', q{source => 'odd'});

# Nor does pg_tandem itself, with its nodes, or what is temporary.
my $session = $source->session;
$session->query(<<'SQL');
CREATE TEMPORARY TABLE scratch (id serial PRIMARY KEY, n int CHECK (n > 0));
CREATE TYPE pg_temp.mood AS ENUM ('a');
CREATE FUNCTION pg_temp.one() RETURNS int RETURN 1;
CREATE STATISTICS public.scratch ON id, n FROM scratch;
SQL
$source->add_node(odd => $odd);
$odd->query('SET default_transaction_read_only = off; DROP EXTENSION pg_tandem');
no_difference($source, $odd, 'the extension on the source alone makes no difference');
no_difference($host, $source, '... nor on the target alone', q{source => 'odd'});
$session->finish;

done_testing();
