# Test how the large tables of PostgreSQL 12 or 13 are cut.  It cannot read a range of pages, so no
# table may be cut in a way that has it scanned more than once.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare     qw(verdict repair);
use TandemTest::Jobs        qw(new_target last_job);
use TandemTest::Peer        qw(skip_without_old_peer new_peer);
use TandemTest::Streams     qw(new_host);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

skip_without_old_peer();

# The node logs its plans, and would rather scan a table than use an index.
my $old = new_peer(
	'old',
	shared_preload_libraries => 'auto_explain',
	'auto_explain.log_min_duration' => 0,
	random_page_cost => 10_000);
my $new = new_cluster('new');
my $host = new_host($new, 'host');
my $source = new_target($host, $old, 'source', <<'SQL');
CREATE TABLE ordered (a int, b int, pad char(900), PRIMARY KEY (a, b));
CREATE TABLE shuffled (id uuid PRIMARY KEY, pad char(900));
CREATE TABLE worded (word text PRIMARY KEY, pad char(900));
INSERT INTO ordered SELECT n / 7, n % 7, n FROM generate_series(1, 40000) n;
INSERT INTO shuffled SELECT md5(n::text)::uuid, n FROM generate_series(1, 20000) n;
INSERT INTO worded SELECT to_char(n, '00000'), n FROM generate_series(1, 20000) n;
ANALYZE
SQL
my $target = new_target($host, $new, 'target');
my $from = q{source => 'source', workers => 4};

# Returns how often each table was scanned to copy or hash a range, since an offset of the log.
sub scans_since
{
	my ($offset) = @_;
	my %scans = (ordered => 0, shuffled => 0, worded => 0);

	for my $plan (split /^(?=\d{4}-)/m, slurp_file($old->logfile, $offset))
	{
		$scans{$1}++
		  if $plan =~ /(?:TO STDOUT|sum\(hash\)).*Seq Scan on (ordered|shuffled|worded)/s;
	}
	return join ' ', @scans{qw(ordered shuffled worded)};
}

is( $host->query(
		"SELECT DISTINCT table_name, predicate ~ 'ctid' FROM tandem.plan($from)
		  WHERE predicate IS NOT NULL"
	),
	'public.ordered|f',
	'a table is cut by its key, but only if it is in that order and the key has no collation');

my $offset = -s $old->logfile;

$host->query("SELECT tandem.copy('target', $from)");
is(scans_since($offset), '0 0 0', 'a copy reads no range by a scan');
cmp_ok(
	$host->query(
		q{SELECT count(*) FROM tandem.job_tasks WHERE phase = 'rows' AND predicate IS NOT NULL}),
	'>', 1,
	'... and has several of them');
same_data($source, $target, name => '... which hold every row once');

$offset = -s $old->logfile;
is(verdict($host, $target, $from), 't|0|0|0|0', 'a compare finds the copy equal');
is(scans_since($offset), '0 1 1', '... by one scan of each table that it cannot read by keys');

$target->query(<<'SQL');
DELETE FROM ordered WHERE a IN (0, 3000) AND b = 1;
INSERT INTO ordered VALUES (-1, 0), (9999999, 0);
UPDATE shuffled SET pad = '' WHERE pad = '19999';
DELETE FROM worded WHERE pad = '12345'
SQL
$offset = -s $old->logfile;
is(verdict($host, $target, $from), 'f|3|2|1|0', 'it finds differences in all parts of the tables');
is(scans_since($offset), '0 2 2', '... by one more scan');

is(verdict($host, $source, q{source => 'target', workers => 4}),
	'f|2|3|1|0', 'so does one with the old node as its target');
is(repair($host), '2|3|1', 'a repair changes those rows there');
same_data($source, $target, name => '... and makes the nodes equal');

done_testing();
