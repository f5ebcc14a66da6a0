# Test that a stream follows pg_partman's maintenance, which makes partitions ahead of the rows and
# retires the old ones.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host catch_up);

plan skip_all => 'pg_partman is not installed' if !has_extension('pg_partman');

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my $source = new_host($cluster, 'shop', <<'SQL');
CREATE SCHEMA partman;
CREATE EXTENSION pg_partman SCHEMA partman;
CREATE SCHEMA retired;
CREATE TABLE click (id bigint PRIMARY KEY, note text) PARTITION BY RANGE (id);
CREATE INDEX ON click (note);
CREATE TABLE invoice (LIKE click INCLUDING ALL) PARTITION BY RANGE (id);
SQL

# Version 5 has only native partitioning, and no word for it.
my $type = $source->query(q{SELECT CASE WHEN extversion < '5' THEN 'native' ELSE 'range' END}
	  . q{ FROM pg_extension WHERE extname = 'pg_partman'});

$source->query(<<"SQL");
SELECT partman.create_parent(p_parent_table => 'public.' || name, p_control => 'id',
    p_type => '$type', p_interval => '10', p_premake => 2)
  FROM unnest('{click, invoice}'::text[]) name;
UPDATE partman.part_config SET retention = '20', retention_keep_table = false
 WHERE parent_table = 'public.click';
UPDATE partman.part_config SET retention = '20', retention_schema = 'retired'
 WHERE parent_table = 'public.invoice';
SQL

my $target = new_target($source, $cluster, 'mirror');

# The template tables have no key.
$source->query(q{SELECT tandem.create_stream('s', full_identity => true)});
$source->query(q{SELECT tandem.add_destination('s', 'mirror')});

my $day = 0;

sub pass_days
{
	my ($days) = @_;

	for (1 .. $days)
	{
		$day++;
		$source->query(<<"SQL");
INSERT INTO click SELECT n, 'new' FROM generate_series($day * 10 - 10, $day * 10 - 1) n;
INSERT INTO invoice SELECT * FROM click WHERE id >= $day * 10 - 10;
UPDATE click SET note = note || '+';
UPDATE invoice SET note = note || '+';
CALL partman.run_maintenance_proc();
SQL
	}
	return;
}

sub follows
{
	my ($name) = @_;

	catch_up($source);
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return same_data($source, $target, rows_only => 1, definitions => 1, name => $name);
}

for (1 .. 4)
{
	pass_days(1);
	catch_up($source);
}
follows('maintenance is followed day by day');
is($target->query(q{SELECT min(id) > 0 FROM click}), 't', 'a retired partition leaves its parent');
is($target->query('SELECT count(*) FROM retired.invoice_p0'), 10, 'one that is kept has its rows');

pass_days(6);
follows('and while the destination is busy with the last day');

$source->query(q{SELECT tandem.pause_stream('s')});
pass_days(6);
$source->query(q{SELECT tandem.resume_stream('s')});
follows('and as a backlog, in which partitions have come and gone');

done_testing();
