# Helpers for the tests of jobs.  They run a copy, and block one at a chosen point.
#
# A job is blocked by a trigger that waits for an advisory lock.  The session that holds that lock
# is called the blocker.

package TandemTest::Jobs;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);

use TandemTest       qw(new_database);
use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(
  new_target copy_to start_copy last_job job_state messages_of tables_of is_untouched
  block_inserts wait_until_blocked unblock block_tasks block_steps wait_for_no_processes
);

my $BLOCKER_LOCK = 4711;

# Makes a database, runs $sql in it, and registers it with $host under its own name.
sub new_target
{
	my ($host, $cluster, $name, $sql) = @_;
	my $target = new_database($cluster, $name);

	$target->query($sql) if defined $sql;
	$host->add_node($name => $target);
	return $target;
}

sub copy_call
{
	my ($target, @arguments) = @_;

	return 'tandem.copy(' . join(', ', literal($target->name), @arguments) . ')';
}

# Runs a copy, and returns its notices.  Dies unless the job ends as "done".
sub copy_to
{
	my ($host, $target, @arguments) = @_;
	my $call = copy_call($target, @arguments);
	my $result = $host->attempt("SELECT state FROM $call");

	croak "$call did not end as done: $result->{out}$result->{err}" if $result->{out} ne 'done';
	return $result->{err};
}

# Starts a copy, and returns its job_id.
sub start_copy
{
	my ($host, $target, @arguments) = @_;

	return $host->query('SELECT job_id FROM ' . copy_call($target, @arguments, 'wait => false'));
}

sub last_job
{
	my ($host) = @_;

	return $host->query('SELECT max(job_id) FROM tandem.jobs');
}

sub job_state
{
	my ($host, $job) = @_;

	return $host->query("SELECT state FROM tandem.jobs WHERE job_id = $job");
}

# Returns the messages that a job has recorded, as lines of level|message.
sub messages_of
{
	my ($host, $job) = @_;

	return $host->query(
		"SELECT level, message FROM tandem.job_messages WHERE job_id = $job ORDER BY happened_at");
}

# Returns the names of a database's user tables, sorted and separated by blanks.
sub tables_of
{
	my ($database) = @_;

	return $database->query(<<'SQL');
SELECT string_agg(name, ' ' ORDER BY name COLLATE "C")
  FROM pg_tables, format('%I.%I', schemaname, tablename) AS name
 WHERE schemaname NOT IN ('pg_catalog', 'information_schema', 'tandem')
SQL
}

# Returns true if the database holds nothing but what initdb made.
sub is_untouched
{
	my ($database) = @_;
	my $objects = join ' UNION ALL ',
	  map { "SELECT oid FROM $_" }
	  qw(pg_namespace pg_class pg_type pg_proc pg_extension pg_largeobject_metadata);

	return $database->query("SELECT count(*) FROM ($objects) made WHERE oid >= 16384") eq '0';
}

# Creates the trigger function, runs $sql to attach it to a table, and returns the blocker.
sub start_blocker
{
	my ($database, $sql) = @_;
	my $lock_holder = $database->session;

	$lock_holder->query(<<"SQL");
CREATE OR REPLACE FUNCTION public.blocker() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN PERFORM pg_advisory_xact_lock_shared($BLOCKER_LOCK); RETURN NEW; END';
$sql;
SELECT pg_advisory_lock($BLOCKER_LOCK)
SQL
	return $lock_holder;
}

# Makes every insert of a row that meets the condition wait.  Returns the blocker, which the
# caller passes to unblock().
sub block_inserts
{
	my ($target, $table, $condition) = @_;

	return start_blocker($target, <<"SQL");
CREATE TRIGGER blocker BEFORE INSERT ON $table FOR EACH ROW WHEN ($condition)
  EXECUTE FUNCTION public.blocker();
ALTER TABLE $table ENABLE ALWAYS TRIGGER blocker
SQL
}

# Blocks a job between its tasks.  Every update in $host that makes a row of tandem.job_task meet
# the condition waits for unblock().
sub block_tasks
{
	my ($host, $condition) = @_;

	return start_blocker(
		$host,
		"CREATE OR REPLACE TRIGGER blocker BEFORE UPDATE ON tandem.job_task FOR EACH ROW
		   WHEN ($condition) EXECUTE FUNCTION public.blocker()"
	);
}

# Blocks a switchover before it records a step.  The step "deleting" is the removal of its record.
# The function joins the extension, so that a stream from or to the host leaves it out.
sub block_steps
{
	my ($host, $step) = @_;
	my $lock_holder = $host->session;

	$host->query(<<"SQL") if $host->query(q{SELECT to_regproc('tandem.blocker')}) eq '';
CREATE FUNCTION tandem.blocker() RETURNS trigger LANGUAGE plpgsql AS \$\$BEGIN
  PERFORM pg_advisory_xact_lock_shared(hashtext(coalesce(NEW.step, 'deleting')), $BLOCKER_LOCK);
  RETURN coalesce(NEW, OLD);
END\$\$;
ALTER EXTENSION pg_tandem ADD FUNCTION tandem.blocker();
CREATE TRIGGER blocker BEFORE INSERT OR UPDATE OF step OR DELETE ON tandem.switchover_state
  FOR EACH ROW EXECUTE FUNCTION tandem.blocker()
SQL
	$lock_holder->query("SELECT pg_advisory_lock(hashtext('$step'), $BLOCKER_LOCK)");
	return $lock_holder;
}

# Waits until a backend other than $former is waiting for the blocker, and returns its pid.
sub wait_until_blocked
{
	my ($target, $former) = @_;
	my $waiting = "FROM pg_locks
	     WHERE locktype = 'advisory' AND objid = $BLOCKER_LOCK AND NOT granted AND pid <> "
	  . ($former // 0)
	  . ' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())';

	$target->wait_for("SELECT count(*) > 0 $waiting");
	return $target->query("SELECT min(pid) $waiting");
}

# Ends the blocker's session, which lets the waiting backends go on.
sub unblock
{
	my ($lock_holder) = @_;

	return $lock_holder->finish;
}

# Waits until the clusters of these databases have no process or connection of the extension.
sub wait_for_no_processes
{
	my @databases = @_;

	$_->wait_for(<<'SQL', 0) for @databases;
SELECT count(*) FROM pg_stat_activity
 WHERE backend_type LIKE 'pg\_tandem%' OR application_name ~ '^pg_(tandem|dump|restore)'
SQL
	return 1;
}

1;
