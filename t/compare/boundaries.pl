# Test tandem.predicates() on the keys of the schemas in t/cases.  The predicates must divide the
# rows exactly, under any session's settings, and an index must be able to serve them.

use strict;
use warnings;

use List::Util qw(sum0);
use TandemTest;
use Test::More;

my $cluster = new_cluster('main');
my $host = new_database($cluster, 'host');
my $source = new_database($cluster, 'source');

$source->load_cases(
	qw(awkward_text collation_keys degenerate_tables inheritance_tree loose_equality_keys
	  odd_identifiers partition_tree user_types uuid_and_composite_keys wide_table));
$source->query(<<'SQL');
CREATE SCHEMA more;
CREATE EXTENSION hstore SCHEMA more;
CREATE TABLE more.by_hstore (k more.hstore PRIMARY KEY);
INSERT INTO more.by_hstore SELECT more.hstore('a', n::text) FROM generate_series(1, 20) n;
CREATE TABLE more.mixed (a int, b citext, c varchar(3), PRIMARY KEY (a, b, c));
INSERT INTO more.mixed SELECT a, b, c
  FROM generate_series(1, 2) a, unnest('{a,B,c,D}'::text[]) b, unnest('{x,y}'::text[]) c;
CREATE TABLE more.samples AS
SELECT date '2020-01-01' + 9 * n AS day,
  timestamptz '2020-01-02 03:04+00' + n * interval '1 hour' AS moment,
  make_interval(0, n % 3 - 1, 0, n % 5 - 2, n - 10) AS span, 1 + n * 3e-16::float8 AS ratio,
  ARRAY[n % 3, n] AS list, int4range(n, 30) AS range, n::bit(5) AS bits,
    chr(96 + n)::char(3) AS padded,
  ('10.0.' || n || '.0/24')::cidr AS network, jsonb_build_object('a', n) AS doc
FROM generate_series(1, 20) n;
SELECT format('CREATE TABLE more.by_%s AS SELECT %1$s AS k FROM more.samples', attname),
  format('ALTER TABLE more.by_%s ADD PRIMARY KEY (k)', attname)
FROM pg_attribute WHERE attrelid = 'more.samples'::regclass AND attnum > 0 \gexec
SQL
$host->query('CREATE EXTENSION pg_tandem');
$host->add_node('source', $source);

my $asker = $host->session;
my $plain = $source->session;
my $odd = $source->session;

$odd->query(<<'SQL');
SET search_path = '';
SET DateStyle = 'SQL, DMY';
SET IntervalStyle = sql_standard;
SET TimeZone = 'Asia/Kathmandu';
SET extra_float_digits = -5;
SET standard_conforming_strings = off;
SET enable_seqscan = off;
SQL

my @tables = split /\n/, $source->query(<<'SQL');
SELECT format('%I.%I', nspname, relname) || '|' || relkind::text
FROM pg_index JOIN pg_class c ON c.oid = indrelid JOIN pg_namespace n ON n.oid = relnamespace
WHERE indisprimary AND nspname NOT LIKE 'pg\_%' ORDER BY 1
SQL
cmp_ok(scalar @tables, '>', 50, 'the cases have keyed tables');

for (@tables)
{
	my ($table, $kind) = /(.*)\|(.)/;
	my $from = $kind eq 'p' ? $table : "ONLY $table";
	my $rows = $plain->query("SELECT count(*) FROM $from");
	my $call = sprintf 'tandem.predicates(%s, 4, source => %s)', literal($table), literal('source');

	# The first call samples, and the second reads what that stored.
	my ($sampled, $stored) =
	  map { $asker->query("SELECT convert_to(predicate, 'UTF8') FROM $call") } 1, 2;
	my @predicates = map { pack 'H*', substr $_, 2 } split /\n/, $stored;
	my $hits = join ' + ', map { "(($_) IS TRUE)::int" } @predicates;
	my $counts = 'SELECT ' . join ', ', map { "(SELECT count(*) FROM $from WHERE $_)" } @predicates;
	my @counts = split /\|/, $plain->query($counts);

	subtest $table => sub {
		is($stored, $sampled, 'stored keys give the same predicates');
		is($plain->query("SELECT count(*) FROM $from WHERE $hits = 1"),
			$rows, 'each row is in one part');
		is($odd->query($counts), join('|', @counts), 'settings and plans make no difference');
		is(sum0(@counts), $rows, 'the parts add up');
		return if $rows < 4;

		is(scalar(grep { abs($_ - $rows / 4) <= 1 } @counts), 4, 'the parts are even');
		like($odd->query("EXPLAIN SELECT * FROM $from WHERE $predicates[1]"),
			qr/Index Cond/, 'the index serves');
	};
}
$_->finish for $asker, $plain, $odd;

# Nobody waits for another's uncommitted keys or durations.
my $sample = q{SELECT count(*) FROM tandem.create_boundaries('more.mixed', %d, source => 'source')};
my $stored = q{SELECT count(*) FROM tandem.boundaries WHERE table_name = 'more.mixed'};
my $holder = $host->session;

$holder->query('BEGIN; ' . sprintf $sample, 3);
is($host->query(sprintf $sample, 7), 7, 'keys are stored beside uncommitted ones');
$holder->query('COMMIT');
is($host->query($stored), 7, 'the last write wins');
$host->query(sprintf $sample, 5);
is($host->query(q{SELECT count(*) FROM tandem.boundary_sets WHERE table_name = 'more.mixed'}),
	1, 'the next write removes both');

$holder->query('BEGIN; LOCK tandem.durations, tandem.boundary_sets');
is($host->query(q{SELECT table_name FROM tandem.plan('{more.mixed}', 'source')}),
	'more.mixed', 'a plan does without locked durations');
is($host->query(q{SELECT count(*) FROM tandem.predicates('more.mixed', 2, 'source')}),
	2, 'predicates do without locked keys');
$host->fails(
	sprintf($sample, 3),
	'55P03',
	qr/could not store/,
	'create_boundaries says that it stored nothing');
$holder->finish;

done_testing();
