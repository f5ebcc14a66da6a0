# Test that a batch is sent to the target together with its COMMIT, and that a missing row is
# detected all the same.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use TandemTest;
use TandemTest::Streams    qw(new_host catch_up);
use TandemTest::BatchModes qw(add_targets on_each each_is write_backlog wait_for_state);
use Test::More;

my $source = new_host(
	new_cluster('home', wal_level => 'logical', max_worker_processes => 16),
	'source',
	join '',
	map {
		"CREATE TABLE $_ (id int PRIMARY KEY, v int);
		 INSERT INTO $_ SELECT generate_series(1, 300), 0;"
	} qw(items ruled));

# The targets have a server of their own, as a stopped worker may hold a lock in its own.
my $away = new_cluster('away', log_line_prefix => '%d ');
my @targets = add_targets($source, undef, $away);

on_each(\@targets, <<'SQL');
CREATE TABLE audit (id int);
CREATE RULE audited AS ON UPDATE TO ruled DO ALSO INSERT INTO audit VALUES (NEW.id);
ALTER TABLE ruled ENABLE ALWAYS RULE audited
SQL

# The worker is stopped while its first statement waits for a row, so all that commits was sent with
# that one.
my @holders = map { $_->session } @targets;

$_->query('BEGIN; SELECT FROM items WHERE id = 1 FOR UPDATE') for @holders;
$source->query(<<'SQL');
BEGIN;
UPDATE items SET v = 1 WHERE id <= 5;
INSERT INTO items VALUES (301, 1), (302, 1), (303, 1), (304, 1);
DELETE FROM items WHERE id IN (303, 304);
COMMIT
SQL
$targets[0]->wait_for(q{SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'transactionid'},
	scalar @targets);

my $worker = $source->query('SELECT pid FROM tandem.streams');


# The first statement can be waiting there before the worker has sent the last.
$source->wait_for("SELECT wait_event = 'Extension' FROM pg_stat_activity WHERE pid = $worker");
kill 'STOP', $worker;
$_->finish for @holders;
ok(eval { $_->wait_for('SELECT sum(v) FROM items', 7); 1 },
	$_->name . ' mode: a batch commits with no second word from the worker')
  for @targets;
kill 'CONT', $worker;

my $log_start = -s $away->logfile;

$source->query('UPDATE ruled SET v = 1 WHERE id <= 3');
catch_up($source);
each_is(\@targets, 'SELECT sum(id) FROM audit', 6, 'a rule on the target acts once');
unlike(slurp_file($away->logfile, $log_start), qr/ERROR/, '... and no statement failed for it');

# In row mode the target checks the counts of a pipeline's first statements, and the worker those of
# the rest.
for my $case ([ items => 10, 'target' ], [ items => 290, 'worker' ], [ ruled => 10, 'worker' ])
{
	my ($table, $id, $checker) = @$case;
	my $sum = $source->query("SELECT sum(v) FROM $table WHERE id <> $id");
	my $row = $source->query("SELECT t FROM $table t WHERE id = $id");

	on_each(\@targets, "DELETE FROM $table WHERE id = $id");
	$log_start = -s $away->logfile;
	write_backlog($source,
		"DO \$\$ BEGIN FOR n IN 1 .. 300 LOOP UPDATE $table SET v = v + 1 WHERE id = n;
		 END LOOP; END \$\$"
	);
	like($_, qr/key \(id\)=\($id\): the row is missing.*P0002/, "row $id of $table is missed")
	  for wait_for_state($source, 'stopped');
	is( slurp_file($away->logfile, $log_start) =~ /^row ERROR: .*division by zero/m
		? 'target'
		: 'worker',
		$checker,
		"... by the $checker");
	each_is(\@targets, "SELECT sum(v) FROM $table",
		$sum, '... and nothing of its transaction commits');

	on_each(\@targets, "INSERT INTO $table VALUES $row");
	$source->query(q{SELECT tandem.resume_stream('s')});
	catch_up($source);
	each_is(
		\@targets,
		"TABLE $table ORDER BY id",
		$source->query("TABLE $table ORDER BY id"),
		'... until the row is back');
}

done_testing();
