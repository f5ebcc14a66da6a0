# Test compares of tables that are divided among workers, and of tables with hundreds of thousands
# of differences.

use strict;
use warnings;

use List::Util qw(max);
use TandemTest;
use TandemTest::Compare qw(new_targets compare_call verdict repair table_counts);
use TandemTest::Jobs    qw(last_job);
use TandemTest::Streams qw(new_host);
use TandemTest::Memory  qw(memory_is_unmeasurable private_memory);
use Test::More;

my $tables = <<'SQL';
CREATE UNLOGGED TABLE by_serial AS SELECT n AS id, n, repeat('x', 900) AS note
  FROM generate_series(1, 24000) n;
CREATE UNLOGGED TABLE by_uuid AS SELECT md5(n::text)::uuid AS id, n, note FROM by_serial;
CREATE UNLOGGED TABLE keyless AS SELECT n % 12000 AS id, n % 12000 AS n, note FROM by_serial;
ALTER TABLE by_serial ADD PRIMARY KEY (id);
ALTER TABLE by_uuid ADD PRIMARY KEY (id);
ANALYZE;
SQL
my $cluster = new_cluster('main', autovacuum => 'off');
my $source = new_host($cluster, 'source', $tables);
my @targets = new_targets($source, $cluster, $tables);

sub ranges_of
{
	my ($table) = @_;

	return $source->query(
		"SELECT predicate FROM tandem.job_tasks
		   WHERE phase = 'digest' AND table_name = 'public.$table' AND job_id = "
		  . last_job($source));
}

# Returns a checksum of some tables, which is cheaper than same_data().
sub sums
{
	my ($database, @names) = @_;

	return $database->query(join ';',
		map { "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM $_ t" } @names);
}

for my $target (@targets)
{
	my $digest = $target->name;

	# These rows move to other pages, and stay the same.
	$target->query("UPDATE $_ SET n = n WHERE n % 50 = 0") for qw(by_serial by_uuid keyless);
	is($source->query('SELECT equal, rows FROM ' . compare_call($target, 'workers => 6')),
		't|72000', "$digest: divided tables are equal");
	like(ranges_of('by_serial'), qr/^"id" < \d+$/m, '... a serial key is cut at its boundary keys');
	like(ranges_of($_), qr/^ctid < /m, "... $_ by pages") for qw(by_uuid keyless);

	$target->query(<<'SQL');
UPDATE by_serial SET note = 'changed' WHERE n % 100 = 1;
DELETE FROM by_serial WHERE n % 1000 = 0;
INSERT INTO by_serial VALUES (-5), (99999);
UPDATE by_uuid SET note = 'changed' WHERE n % 100 = 1;
DELETE FROM by_uuid WHERE n % 1000 = 0;
INSERT INTO by_uuid VALUES (md5('')::uuid);
DELETE FROM keyless WHERE n % 1000 = 0;
INSERT INTO keyless SELECT * FROM keyless WHERE n % 1000 = 7;
SQL
	is(verdict($source, $target, 'workers => 6', q{mode => 'count'}),
		'f|45|0|0|0', 'their counts add up');
	verdict($source, $target, 'workers => 6');
	is_deeply(
		table_counts($source),
		{
			'public.by_serial' => 'done|24|2|240',
			'public.by_uuid' => 'done|24|1|240',
			'public.keyless' => 'done|24|24|0'
		},
		'differences in every range, and beyond the first and last key');
	is(repair($source), '72|27|480', '... are repaired');
	is( sums($target, qw(by_serial by_uuid keyless)),
		sums($source, qw(by_serial by_uuid keyless)),
		'... exactly');
}

my $target = $targets[0];
my $first = q{SELECT min(key[1]::int) FROM tandem.boundaries WHERE table_name = 'public.by_serial'};

cmp_ok($source->query($first), '<', 1000, 'the first compare stored keys');
$source->query('DELETE FROM by_serial WHERE id <= 6000');
is(verdict($source, $target, q{tables => '{by_serial}'}),
	'f|0|6000|0|0', 'stale keys still cover the table');
cmp_ok($source->query($first), '>', 6000, '... and are refreshed');

# More rows differ than a worker lists or examines at once.
$_->query(
	'CREATE UNLOGGED TABLE many (id int PRIMARY KEY, n int); CREATE UNLOGGED TABLE heap (n int)')
  for $source, $target;
$source->query(
	'INSERT INTO many SELECT generate_series(1, 140000), 0;
	 INSERT INTO heap SELECT generate_series(1, 140000)'
);
$target->query(
	'INSERT INTO many SELECT generate_series(11, 140020), 1;
	 INSERT INTO heap SELECT generate_series(100001, 260000)'
);
$_->query('ANALYZE many, heap') for $source, $target;

my $job = $source->query('SELECT job_id FROM '
	  . compare_call($target, q{tables => '{many, heap}'}, 'rechecks => 1', 'wait => false'));
my $watcher = $source->session;
my $peak = 0;

wait_until(
	'the compare to end',
	sub {
		my @pids = split /\n/,
		  $watcher->query(
			q{SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'pg\_tandem%'});

		$peak = max $peak, private_memory(@pids) // 0;
		$watcher->query("SELECT state FROM tandem.jobs WHERE job_id = $job") ne 'running';
	});
$watcher->finish;
is_deeply(
	table_counts($source),
	{ 'public.many' => 'done|10|20|139990', 'public.heap' => 'done|100000|120000|0' },
	'every row differs');
is($source->query("SELECT count(*) FROM tandem.differences WHERE job_id = $job"),
	2000, '... a thousand of each table are kept');
SKIP:
{
	skip memory_is_unmeasurable(), 1 if memory_is_unmeasurable();
	ok($peak > 0 && $peak < 64 * 1024, '... in bounded memory') or diag "$peak kB";
}
repair($source);
is(sums($target, qw(many heap)), sums($source, qw(many heap)), '... and all are repaired');

done_testing();
