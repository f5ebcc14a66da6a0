# Test that the tables of an unfinished copy are recognized as such by later copies, and that
# resuming the job finishes them.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs
  qw(new_target copy_to start_copy last_job block_inserts wait_until_blocked unblock);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');
my $items = 'CREATE TABLE items (id int);';

$source->query(<<"SQL");
CREATE EXTENSION pg_tandem;
$items
INSERT INTO items SELECT generate_series(1, 100);
CREATE TABLE guarded AS SELECT generate_series(1, 20000) AS id;
ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
SQL

sub cancelled_copy
{
	my ($name) = @_;
	my $target = new_target($source, $cluster, $name, $items);
	my $blocker = block_inserts($target, 'items', 'true');
	my $job = start_copy($source, $target);

	wait_until_blocked($target);
	$source->query("SELECT tandem.cancel($job)");
	unblock($blocker);
	$target->query('DROP FUNCTION blocker CASCADE');
	return ($target, $job);
}

my ($target, $job) = cancelled_copy('again');
for my $if_exists (qw(error truncate append))
{
	$source->fails(
		"SELECT tandem.copy('again', if_exists => '$if_exists')",
		'55000',
		qr/public\.guarded .* created by copy job $job,.*resume/s,
		"a new copy refuses the unfinished tables: $if_exists");
}
is($source->query(q{SELECT count(*) FROM tandem.preflight('again', '{items}')}),
	0, '... and no others');
$source->query("SELECT tandem.resume($job)");
same_data($source, $target, definitions => 1, name => 'resuming finishes them');

($target, $job) = cancelled_copy('dropped');
$target->query('DROP TABLE guarded');
like(
	copy_to($source, $target),
	qr/WARNING: .*copy job $job is unfinished/,
	'once they are dropped, there is only a warning');
copy_to($source, $target, q{if_exists => 'truncate'});
same_data(
	$source, $target,
	definitions => 1,
	name => '... and their namesakes are not held against later copies');

# An event trigger fails the job before it has loaded anything.
sub failed_in_schema
{
	my ($name, $if_exists) = @_;
	my $failed = new_target($source, $cluster, $name, $items . <<'SQL');
CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN
  IF to_regclass('public.guarded') IS NOT NULL THEN RAISE duplicate_object; END IF;
END$$;
CREATE EVENT TRIGGER refuse ON ddl_command_end EXECUTE FUNCTION refuse();
ALTER EVENT TRIGGER refuse ENABLE ALWAYS;
SQL

	$source->fails("SELECT tandem.copy('$name', if_exists => '$if_exists')",
		'42710', qr/schema: /, 'a job fails in its schema');
	$failed->query('DROP FUNCTION refuse CASCADE; INSERT INTO items VALUES (1)');
	return ($failed, last_job($source));
}

($target, $job) = failed_in_schema('loaded', 'error');
$source->fails(
	"SELECT tandem.resume($job)",
	'55000',
	qr/public\.items .* rows that the job did not copy/,
	'... and minds rows that came since');
$target->query('TRUNCATE items');
$source->query("SELECT tandem.resume($job)");
same_data($source, $target, name => '... until they are gone');

($target, $job) = failed_in_schema('replaced', 'truncate');
$source->query("SELECT tandem.resume($job)");
same_data($source, $target, name => '... and still truncates, if it was to');

# The only worker is blocked before it has begun the created table.
$source->query('INSERT INTO items SELECT generate_series(101, 40000)');
$target = new_target($source, $cluster, 'appended', $items);
my $blocker = block_inserts($target, 'items', 'NEW.id = 1');
$source->query('DELETE FROM tandem.durations');
$job = start_copy($source, $target, q{workers => 1, if_exists => 'append'});
wait_until_blocked($target);
$source->query("SELECT tandem.cancel($job)");
unblock($blocker);
$target->query('INSERT INTO guarded VALUES (0)');
$source->query("SELECT tandem.resume($job)");
is($target->query('SELECT count(*) FROM guarded'),
	20001, 'a resumed append keeps rows that came since');

done_testing();
