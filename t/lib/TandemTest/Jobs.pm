# What the tests of jobs share: running a copy, and holding one still.

package TandemTest::Jobs;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);

use TandemTest       qw(new_database);
use TandemTest::Psql qw(literal);

our @EXPORT_OK = qw(
  new_target copy_to start_copy last_job job_state messages_of tables_of is_untouched
  close_gate await_gate open_gate hold_tasks await_no_processes
);

my $GATE_LOCK = 4711;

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

# Copies, and returns the notices.  Dies unless the job ends as "done".
sub copy_to
{
	my ($host, $target, @arguments) = @_;
	my $call   = copy_call($target, @arguments);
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

sub messages_of
{
	my ($host, $job) = @_;

	return $host->query("SELECT level, message FROM tandem.job_messages WHERE job_id = $job ORDER BY happened_at");
}

# The names of a database's own tables, in order, with blanks between them.
sub tables_of
{
	my ($database) = @_;

	return $database->query(<<'SQL');
SELECT string_agg(name, ' ' ORDER BY name COLLATE "C")
  FROM pg_tables, format('%I.%I', schemaname, tablename) AS name
 WHERE schemaname NOT IN ('pg_catalog', 'information_schema', 'tandem')
SQL
}

# Does the database hold nothing but what initdb made?
sub is_untouched
{
	my ($database) = @_;
	my $objects = join ' UNION ALL ',
	  map { "SELECT oid FROM $_" } qw(pg_namespace pg_class pg_type pg_proc pg_extension pg_largeobject_metadata);

	return $database->query("SELECT count(*) FROM ($objects) made WHERE oid >= 16384") eq '0';
}

# Returns the session that keeps the gate, which $sql puts in somebody's way.
sub keep_gate
{
	my ($database, $sql) = @_;
	my $keeper = $database->session;

	$keeper->query(<<"SQL");
CREATE OR REPLACE FUNCTION public.gate() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN PERFORM pg_advisory_xact_lock_shared($GATE_LOCK); RETURN NEW; END';
$sql;
SELECT pg_advisory_lock($GATE_LOCK)
SQL
	return $keeper;
}

# From now on, whoever inserts a row that meets the condition waits for
# open_gate(), which takes the result.
sub close_gate
{
	my ($target, $table, $condition) = @_;

	return keep_gate($target, <<"SQL");
CREATE TRIGGER gate BEFORE INSERT ON $table FOR EACH ROW WHEN ($condition) EXECUTE FUNCTION public.gate();
ALTER TABLE $table ENABLE ALWAYS TRIGGER gate
SQL
}

# The same between tasks: the gate is in $host, for whoever changes a row of
# tandem.job_task so that it meets the condition.
sub hold_tasks
{
	my ($host, $condition) = @_;

	return keep_gate($host,
		"CREATE OR REPLACE TRIGGER gate BEFORE UPDATE ON tandem.job_task FOR EACH ROW WHEN ($condition) EXECUTE FUNCTION public.gate()");
}

# Waits until a backend other than $former stands at the gate, and returns its pid.
sub await_gate
{
	my ($target, $former) = @_;
	my $waiting =
		"FROM pg_locks WHERE locktype = 'advisory' AND objid = $GATE_LOCK AND NOT granted AND pid <> "
	  . ($former // 0)
	  . ' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())';

	$target->wait_for("SELECT count(*) > 0 $waiting");
	return $target->query("SELECT min(pid) $waiting");
}

sub open_gate
{
	my ($keeper) = @_;

	return $keeper->finish;
}

# Waits until the clusters of these databases have no process or connection of the extension.
sub await_no_processes
{
	my @databases = @_;

	$_->wait_for(<<'SQL', 0) for @databases;
SELECT count(*) FROM pg_stat_activity
 WHERE backend_type LIKE 'pg\_tandem%' OR application_name ~ '^pg_(tandem|dump|restore)'
SQL
	return 1;
}

1;
