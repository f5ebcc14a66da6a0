# Test that a repair and its script lose no row.  They must never cascade a delete or leave a row
# without its parent, and must roll back if the target has changed.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict repair run_script);
use TandemTest::Jobs    qw(new_target last_job);
use TandemTest::Streams qw(new_host);
use Test::More;

my $tables = <<'SQL';
CREATE TABLE parents (id int PRIMARY KEY, code text UNIQUE);
CREATE TABLE children (id int PRIMARY KEY, parent int REFERENCES parents ON DELETE CASCADE);
CREATE TABLE notes (parent int REFERENCES parents ON DELETE SET NULL);
CREATE TABLE items (id int PRIMARY KEY, note text);
INSERT INTO parents VALUES (1, 'a'), (2, 'b');
INSERT INTO children VALUES (1, 1), (2, 2);
INSERT INTO items VALUES (1, E'it''s $repair$ :x \\q\n\\echo\r;');
SQL
my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source',
	"$tables CREATE ROLE writer LOGIN IN ROLE pg_read_all_data, pg_write_all_data");
my $target = new_target($source, $cluster, 'target', $tables);

$source->add_node(as_writer => $target->with(user => 'writer'));

sub contents
{
	return $target->query(join ';',
		map { "SELECT t::text FROM $_ t ORDER BY 1" } qw(parents children notes items));
}

# Tests that the repair of some tables fails, as does its script, and both change nothing.
sub refused
{
	my ($node, $patterns, $sqlstate, $pattern, $name) = @_;
	my $before = contents();

	verdict($source, $node, "tables => '$patterns'");

	my $job = last_job($source);
	$source->fails("SELECT tandem.repair($job)", $sqlstate, $pattern, "$node: $name");
	is( run_script($source, $node eq 'target' ? $target : $target->with(user => 'writer'), $job)
		  ->{sqlstate},
		$sqlstate,
		'... so does the script');
	return is(contents(), $before, '... and nothing has changed');
}

sub is_repaired
{
	my ($node, $counts, $name) = @_;

	verdict($source, $node);
	is(repair($source), $counts, "$node: $name");
	return is_deeply([ differences($source, $target) ], [], '... and the tables are in sync');
}

for my $case (
	[ target => '23503', qr/would violate foreign key/ ],
	[ as_writer => '2BP01', qr/would cascade/ ])
{
	my ($node, @error) = @$case;

	for my $referrer ('children VALUES (9, 9)', 'notes VALUES (9)')
	{
		$target->query("INSERT INTO parents VALUES (9, 'z'); INSERT INTO $referrer");
		refused($node, '{parents}', @error, "deleting the parent of $referrer fails");
		is_repaired($node, '0|2|0', 'both tables together are repaired');
	}

	$target->query('DELETE FROM parents WHERE id = 2');
	refused(
		$node, '{children}', '23503',
		qr/foreign key/,
		'inserting a child without its parent fails');
	is_repaired($node, '2|0|0', 'both tables together are repaired');
}

# Values that traded places can only be repaired by deleting and inserting.
$target->query(
	q{UPDATE parents SET code = upper(code); UPDATE parents SET code = translate(code, 'AB', 'ba')}
);
refused('as_writer', '{parents}', '2BP01', qr/would cascade/, 'replacing parents fails');

my $enable =
  q{SELECT format('ALTER TABLE parents ENABLE %s TRIGGER %I', :'how', tgname)
      FROM pg_trigger WHERE tgrelid = 'parents'::regclass \gexec};
$target->query("\\set how ALWAYS\n$enable");
refused(
	'target', '{parents}', '2BP01',
	qr/would cascade/,
	'it fails too where foreign keys act on replicas');
$target->query("\\set how ''\n$enable");
is_repaired('target', '0|0|2', 'otherwise the children stay');

$target->query('DELETE FROM items');
verdict($source, $target);
my $job = last_job($source);
my $script = $source->query("SELECT tandem.repair_script($job)");
is($target->attempt($script)->{err}, '', 'values in a script stay data');
same_data($source, $target);

$target->query(q{INSERT INTO items VALUES (2), (3)});
verdict($source, $target);
$job = last_job($source);
$script = $source->query("SELECT tandem.repair_script($job)");
$target->query('DELETE FROM items WHERE id = 2');
is($target->attempt($script)->{sqlstate}, '55000', 'a script that no longer fits is undone');

my $locker = $target->session;
$locker->query('BEGIN; LOCK items');
$source->fails(
	"SELECT tandem.$_($job)",
	'55P03',
	qr/node "target".*items/s,
	"$_ does not queue for a locked table") for qw(repair_script repair);
$locker->finish;
is($source->query('SELECT state FROM tandem.resume(' . last_job($source) . ')'),
	'done', 'a failed repair resumes');
same_data($source, $target);

$target->query('INSERT INTO items VALUES (2)');
verdict($source, $target);
$job = last_job($source);
$target->query('ALTER TABLE items DROP CONSTRAINT items_pkey');
$source->fails(
	"SELECT tandem.repair($job)",
	'55000',
	qr/no longer apply.*Compare again/s,
	'a table whose key has changed since is refused');

$locker = $source->session;
$locker->query('BEGIN; LOCK tandem.job_table');
my $call = $source->background("SELECT tandem.repair($job)");
$source->wait_for(
	q{SELECT count(*) FROM pg_stat_activity
	    WHERE wait_event = 'relation' AND query ^@ 'SELECT tandem.repair'},
	1);
$locker->submit(q{SELECT tandem.purge('0'); COMMIT})->finish;
like(
	$call->finish->{err},
	qr/ERROR:  42704: the job was just removed/,
	'a compare that is purged during the call is refused');

done_testing();
