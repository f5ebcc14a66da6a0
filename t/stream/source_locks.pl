# Test that a stream's DDL on the source gives way to the application, so that the application is
# never the victim of a deadlock with it.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync leftovers);

# The server logs any wait that reaches deadlock_timeout.
my $cluster =
  new_cluster('main', wal_level => 'logical', log_lock_waits => 'on', autovacuum_naptime => 1);
my $source = new_host($cluster, 'shop', 'CREATE TABLE first (id int PRIMARY KEY)');
my $target = new_target($source, $cluster, 'mirror');
my $app = $source->session;

sub wait_for_lock_error
{
	my ($table) = @_;

	return $source->wait_for(
		"SELECT error ~ 'Table public.$table is locked by process' FROM tandem.streams");
}

$source->query(
	q{SELECT tandem.create_stream('s', full_identity => true);
	  SELECT tandem.add_destination('s', 'mirror', workers => 1)}
);

$app->query(<<'SQL');
BEGIN;
CREATE TABLE a (id int PRIMARY KEY);
CREATE TABLE b (id int PRIMARY KEY, n int);
COMMIT AND CHAIN;
LOCK b IN SHARE UPDATE EXCLUSIVE MODE
SQL
wait_for_lock_error('b');
is($source->attempt('SET lock_timeout = 1000; CREATE INDEX CONCURRENTLY ON a (id)')->{err},
	'', 'it keeps no table while another is locked');
$app->query('COMMIT');
is_in_sync($source, $source, $target, 'and publishes both afterwards');

$app->query(
	'BEGIN; CREATE TABLE keyless (n int); COMMIT AND CHAIN; INSERT INTO keyless VALUES (1)');
wait_for_lock_error('keyless');
$app->query('COMMIT');
$app->finish;
is_in_sync($source, $source, $target, 'a full identity is set once the writer has gone');
unlike(
	slurp_file($cluster->logfile),
	qr/pg_tandem[^\n]*still waiting for/,
	'none of its waits has lasted for deadlock_timeout');
$source->query(q{SELECT tandem.drop_stream('s')});

# This vacuum would take minutes.
$source->query(<<'SQL');
CREATE TABLE slow (id int PRIMARY KEY, pad char(500))
  WITH (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
INSERT INTO slow SELECT generate_series(1, 10000), ''
SQL
$source->wait_for(
	q{SELECT count(*) > 0 FROM pg_locks
	    WHERE relation = 'slow'::regclass AND mode = 'ShareUpdateExclusiveLock'}
);
is($source->attempt(q{SELECT tandem.create_stream('s', '{slow}')})->{err},
	'', 'autovacuum gives way to it');
$source->query(q{SELECT tandem.drop_stream('s')});
is(leftovers($source), '', 'nothing is left');

done_testing();
