# Test that a job with a max_rate, which reads its ranges in slices, still reads every row once.
#
# The source's log shows the slices.  If PEER_CONFIG names 12 or 13, the source is of that version.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use TandemTest;
use TandemTest::Compare qw(verdict);
use TandemTest::Jobs    qw(new_target copy_to);
use TandemTest::Peer    qw(peer_is_old new_peer);
use TandemTest::Streams qw(new_host);
use Test::More;

my $cluster = new_cluster('main');
my @source = ('source', log_statement => 'all', autovacuum => 'off');
my $source_cluster = peer_is_old() ? new_peer(@source) : new_cluster(@source);
my $host = new_host($cluster, 'host');
my $source = new_database($source_cluster, 'source');
$host->add_node(source => $source);

$source->query(<<'SQL');
CREATE TYPE mood AS (word text);
CREATE TABLE gaps (id int PRIMARY KEY, note text);
INSERT INTO gaps SELECT n, md5(n::text) FROM generate_series(1, 12000) n;
DELETE FROM gaps WHERE id < 5000 OR id > 9000;
CREATE TABLE texts AS SELECT n % 5000 AS n, ROW(E'a\n' || n % 5000)::mood AS m
  FROM generate_series(1, 10000) n;
CREATE TABLE no_columns AS SELECT FROM generate_series(1, 20000);
CREATE TABLE toasted (id int PRIMARY KEY, body text);
ALTER TABLE toasted ALTER body SET STORAGE external;
INSERT INTO toasted SELECT n, repeat(md5(n::text), 400) FROM generate_series(1, 60) n;
CREATE TABLE large (id int PRIMARY KEY, store text COLLATE "C", note text);
INSERT INTO large SELECT n, n / 10, repeat(md5(n::text), 30) FROM generate_series(1, 24000) n;
CREATE INDEX ON large (store);
ANALYZE;
SQL
my $has_page_ranges = !peer_is_old();

my $from = q{source => 'source'};
my $small = q{exclude => '{large}'};
my $log_offset = 0;

# Returns how many statements have read a table by ctids since the last call of forget_slices().
sub slices_of
{
	my ($table) = @_;
	my $log = slurp_file($source_cluster->logfile, $log_offset) =~ s/\n\t/ /gr;

	return scalar grep { /statement: / && !/EXPLAIN/ && /"$table".*ctid (?:<|>=|= ANY)/ }
	  split /\n/, $log;
}

sub forget_slices
{
	$log_offset = -s $source_cluster->logfile;
	return;
}

my $target = new_target($host, $cluster, 'target');
copy_to($host, $target, $from, $small, q{max_rate => '900 kB'});
SKIP:
{
	skip 'a copy from this version is not cut', 3 unless $has_page_ranges;
	cmp_ok(slices_of($_), '>', 1, "a copy reads table $_ in slices") for qw(gaps texts no_columns);
}

copy_to($host, $target, $from, q{tables => '{large}'}, q{max_rate => '12 MB'}, 'workers => 2');
same_data($source, $target, rows_only => 1, name => 'a copy in slices has every row once');

forget_slices();
is( verdict($host, $target, $from, q{tables => '{large}'}, q{max_rate => '12 MB'}, 'workers => 2'),
	't|0|0|0|0',
	'a compare in slices of ranges finds the nodes equal');
cmp_ok(slices_of('large'), '>=', 4, '... and reads half a second at a time');
is($host->query('SELECT rows FROM tandem.comparisons'), 24000, '... and counts every row once');

$target->query(<<'SQL');
DELETE FROM gaps WHERE id IN (5000, 9000);
UPDATE toasted SET body = 'changed' WHERE id IN (1, 30, 60);
INSERT INTO texts SELECT * FROM texts WHERE n = 1;
SQL
forget_slices();
is(verdict($host, $target, $from, $small, q{max_rate => '1200 kB'}, 'rechecks => 0'),
	'f|2|2|3|0', 'it finds differences in any slice');
cmp_ok(slices_of('gaps'), '>=', 4, '... with both rounds in slices');
SKIP:
{
	skip 'this version reads whole pages', 1 unless $has_page_ranges;
	cmp_ok(slices_of('toasted'), '>=', 4, '... even of one page, if the bulk is in TOAST');
}

forget_slices();
is( verdict(
		$host, $target, $from,
		q{tables => '{gaps}', mode => 'count', rechecks => 0, max_rate => '1200 kB'}),
	'f|2|0|0|0',
	'rows are counted in slices');
cmp_ok(slices_of('gaps'), '>=', 4, '... each time');

# A router's table counts with its pages, unless the source has a cheaper way to its rows.
sub routed_target
{
	my ($name, $kind, $argument) = @_;
	my $routed = new_target($host, $cluster, $name);

	$host->query(<<"SQL");
SELECT tandem.alter_node('$name', node_group => '$name', external_id => '7');
SELECT tandem.route_by_$kind('$name', '{large}', '$argument', $from)
SQL
	return $routed;
}

my $checksum = 'SELECT count(*), sum(hashtext(t::text)) FROM large t';
my $scanned = routed_target('scanned', 'filter', 'id % 1000 = 1');
forget_slices();
copy_to($host, $scanned, $from, q{tables => '{large}', max_rate => '16 MB', workers => 1});
is( $scanned->query($checksum),
	$source->query("$checksum WHERE id % 1000 = 1"),
	'a routed copy has its rows');
SKIP:
{
	skip 'a copy from this version is not cut', 1 unless $has_page_ranges;
	cmp_ok(slices_of('large'), '>=', 3, '... and reads in slices, however few those are');
}

# At this rate, the table's pages would take seven minutes.
my $indexed = routed_target('indexed', 'column', 'store');
copy_to($host, $indexed, $from, q{tables => '{large}', max_rate => '64 kB', workers => 1});
is( $indexed->query($checksum),
	$source->query("$checksum WHERE store = '7'"),
	'the pages that an index spares do not count');

done_testing();
