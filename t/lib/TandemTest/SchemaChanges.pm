# Helpers for the tests of streams that follow schema changes.  The stream is always named "s", and
# a target is known to the host under the name of its database.

package TandemTest::SchemaChanges;

use strict;
use warnings;

use Exporter       qw(import);
use File::Basename qw(dirname);
use Test::More;

use TandemTest              qw(new_database differences literal);
use TandemTest::Definitions qw(dump_and_restore);
use TandemTest::Jobs        qw(new_target);
use TandemTest::Psql        qw(timeout);

our @EXPORT_OK = qw(
  wait_for_target definition_differences unfollowed is_followed
  unfinished_indexes new_stalling_stream stall_at release
);

# The schemas that are no part of a comparison.  "test" has what stalls a target.
my $IGNORED = qr/tandem|tandem_dropped|test/;

# Waits until a destination has all that the source has committed.  Returns the error, if any.
sub wait_for_target
{
	my ($host, $target, @arguments) = @_;
	my $call = join ', ', q{'s'}, literal($target->name), literal(int(timeout() * 0.8) . ' s'),
	  @arguments;
	my $result = $host->attempt("SELECT tandem.catch_up($call)");

	return $result->{ok} ? () : $result->{err};
}

# Returns what the pg_dump of a cluster's version says of a database, or of one schema in it.
sub dumped_definitions
{
	my ($cluster, $database, $schema) = @_;
	my $pg_dump = $cluster->installed_command('pg_dump');

	local $ENV{PATH} = ($pg_dump =~ m{/} ? dirname($pg_dump) . ':' : '') . $ENV{PATH};
	my $ignored_name = qr/(?:SCHEMA |FOREIGN DATA WRAPPER )?$IGNORED|stall_\w+/;

	return [
		grep   { !/; Schema: $IGNORED;|\AName: (?:$ignored_name);/ }
		  grep { !defined $schema || /; Schema: $schema;/ }
		  @{ TandemTest::SameData::definitions($database) }
	];
}

# Returns the entries that only one of two dumps has.
sub unmatched_entries
{
	my ($expected, $found) = @_;
	my %surplus;

	$surplus{$_}-- for @$expected;
	$surplus{$_}++ for @$found;
	return map { ($surplus{$_} < 0 ? 'only on the source: ' : 'only on the target: ') . $_ }
	  grep { $surplus{$_} } sort keys %surplus;
}

# Returns a dump without what an upgrade does not keep.  The schema "public" has other defaults from
# 15 on.  From 18 on, a NOT NULL has a name, which stays when its column or table is renamed.
sub across_versions
{
	my ($entries) = @_;

	return [
		map  { s/ CONSTRAINT "?\w+_not_null\d*"?(?= NOT NULL)//gr }
		grep { !/\AName: (?:SCHEMA )?public;/ } @$entries
	];
}

# Returns how the dumps of two databases, or of one schema in them, differ.
#
# Some expressions are printed differently once they have been dumped and restored, and so is much
# else by another version.  So an object may also be as in a restored dump of the source.
sub definition_differences
{
	my ($source, $target, $schema) = @_;
	my $cluster = $target->cluster;
	my $is_upgrade = $source->cluster->pg_version->major != $cluster->pg_version->major;
	my $dump = sub {
		my $entries = dumped_definitions($cluster, @_, $schema);

		return $is_upgrade ? across_versions($entries) : $entries;
	};
	my $heading = qr/(Name: .*?; Schema: .*?;)/;
	my $found = $dump->($target);
	my %differs = map { /$heading/ ? ($1 => 1) : () } unmatched_entries($dump->($source), $found);

	return if !%differs;
	new_database($cluster, 'postgres')->query('DROP DATABASE IF EXISTS restored');

	my $restored = new_database($cluster, 'restored');

	dump_and_restore($source, $restored,
		qw(--schema-only --no-publications --exclude-schema=tandem));
	return grep { /$heading/ && $differs{$1} } unmatched_entries($dump->($restored), $found);
}

# Lets a destination catch up, and returns a line for each way in which it then differs.
sub unfollowed
{
	my ($host, $source, $target) = @_;
	my @faults = wait_for_target($host, $target);

	return @faults, $host->query(q{SELECT * FROM tandem.schema_changes WHERE status <> 'done'})
	  if @faults;
	return grep({ !/^$IGNORED\./ } differences($source, $target, rows_only => 1)),
	  definition_differences($source, $target), unfinished_indexes($target);
}

# Tests that a destination catches up, and then has the source's rows and definitions.
sub is_followed
{
	my ($host, $source, $target, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is(join("\n", unfollowed($host, $source, $target)), '', $name);
}

# Returns the indexes that an interrupted build has left.  pg_dump does not show an invalid one.
sub unfinished_indexes
{
	my ($target) = @_;

	return split /\n/, $target->query(<<'SQL');
SELECT 'unfinished index ' || oid::regclass FROM pg_class JOIN pg_index ON indexrelid = oid
 WHERE NOT indisvalid OR relname LIKE 'pg\_tandem\_build%'
SQL
}

# Makes a source with $sql, and streams it to a target.  Returns the two.
#
# The source has the function stall_on(), which returns its argument, and the domain "stalling",
# which calls it.  Given -1, the function waits as TandemTest::Jobs::wait_until_blocked() expects.
sub new_stalling_stream
{
	my ($host, $source_cluster, $target_cluster, $sql) = @_;
	my $source = new_target($host, $source_cluster, 'source', <<"SQL");
CREATE FUNCTION stall_on(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
  AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(4711) WHERE n = -1; RETURN n; END';
CREATE DOMAIN stalling AS int CHECK (stall_on(VALUE) = VALUE);
$sql
SQL
	my $target = new_target($host, $target_cluster, 'target');

	$host->query(
		q{SELECT tandem.create_stream('s', source => 'source');
		  SELECT tandem.add_destination('s', 'target')});
	$target->query(<<'SQL');
CREATE SCHEMA test;
CREATE TABLE test.point (moment text, pattern text);
CREATE TABLE test.commits ();
CREATE FUNCTION test.stall_commit() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(4711); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON test.commits INITIALLY DEFERRED
  FOR EACH ROW EXECUTE FUNCTION test.stall_commit();
ALTER TABLE test.commits ENABLE ALWAYS TRIGGER stall;
CREATE FUNCTION test.stall_ddl() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_advisory_xact_lock_shared(4711)
     FROM test.point WHERE 'ddl_command_' || moment = TG_EVENT AND current_query() ~ pattern;
  INSERT INTO test.commits SELECT FROM test.point
   WHERE moment = 'commit' AND TG_EVENT = 'ddl_command_end' AND current_query() ~ pattern;
END $$;
CREATE EVENT TRIGGER stall_start ON ddl_command_start EXECUTE FUNCTION test.stall_ddl();
CREATE EVENT TRIGGER stall_end ON ddl_command_end EXECUTE FUNCTION test.stall_ddl();
ALTER EVENT TRIGGER stall_start ENABLE ALWAYS;
ALTER EVENT TRIGGER stall_end ENABLE ALWAYS
SQL
	return ($source, $target);
}

# Stalls such a target at the "start", the "end" or the "commit" of the DDL that matches a pattern,
# or without those in stall_on(-1).  Returns the session that the caller passes to release().
sub stall_at
{
	my ($target, $moment, $pattern) = @_;
	my $holder = $target->session;

	$holder->query('SELECT pg_advisory_lock(4711); DELETE FROM test.point;'
		  . sprintf('INSERT INTO test.point VALUES (%s, %s)', literal($moment), literal($pattern)));
	return $holder;
}

# Ends a session.  It is told to quit, as a server that was started since keeps its input open.
sub release
{
	my ($holder) = @_;

	return $holder->submit('\quit')->finish;
}

1;
