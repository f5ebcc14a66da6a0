# Test that a node's error names the statement that failed, and that DEBUG3 logs every remote
# statement.  Neither may show a value or a secret.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target copy_to last_job);
use TandemTest::Streams qw(new_host);

my $cluster = new_cluster('main');
my $host = new_host($cluster, 'host', <<'SQL');
CREATE TABLE person (id int PRIMARY KEY, name text, pin bigint);
INSERT INTO person VALUES (1, 'hidden name', 87654321), (2, E'hidden\\'' name', 87654321);
CREATE FUNCTION greet() RETURNS text LANGUAGE sql AS $body$ SELECT $$ hidden $$ || 'hidden' $body$;
CREATE TABLE noted (a text DEFAULT 'it''s hidden', b bigint DEFAULT 87654321);
SQL

# Returns the statements that follow $heading in the server log.
sub logged
{
	my ($heading) = @_;

	return join "\n", slurp_file($cluster->logfile) =~ /\Q$heading\E(.*)/g;
}

my $locked = new_target($host, $cluster, 'locked');
my $locker = $locked->session;
my $WAITER = q{FROM pg_stat_activity WHERE datname = 'locked' AND wait_event_type = 'Lock'};

$locker->query('BEGIN; LOCK pg_extension');
my $call = $host->background(q{SELECT tandem.plan(source => 'locked')});
$host->wait_for("SELECT count(pg_cancel_backend(pid)) $WAITER", 1);
my $error = $call->finish->{err};
$locker->finish;
like(
	$error,
	qr/CONTEXT:  remote SQL command: WITH config .* NOT IN \('\?', '\?'\).*\$1/,
	"a node's error has its statement, without constants");

$host->query('ALTER DATABASE host SET log_min_messages = debug3');

my $mirror = new_target($host, $cluster, 'mirror');
copy_to($host, $mirror);
$mirror->query(q{UPDATE person SET name = 'other'});
$host->query(q{SELECT tandem.compare('mirror')});
$host->query('SELECT tandem.repair(' . last_job($host) . ')');
same_data($host, $mirror);

my $masked = new_database($cluster, 'masked');
$host->add_node(masked => $masked);
$host->query(<<'SQL');
SELECT tandem.alter_node('masked', node_group => 'outside');
SELECT tandem.map_table('outside', 'person', expressions => jsonb_build_object(
  'name', $e$md5(name /* hidden /* hidden */ hidden */ || $k$hidden$k$
    || E'\\' || 'hidden' || E'\' hidden')$e$,
  'pin', 'pin # 87654321'));
SQL
copy_to($host, $masked, q{tables => '{person}'});

like(
	slurp_file($cluster->logfile),
	qr/DEBUG:  connected to node "mirror"/,
	'a connection is logged');
like(
	logged('sending to node "mirror": '),
	qr/CREATE TABLE \S*noted.* DEFAULT '\?'.* bigint DEFAULT \?/,
	'so is each statement');
like(logged('sending to node "local": '), qr/md5\(/, '... also one with a mask');
unlike(logged('sending to node '), qr/hidden|87654321/, '... and none has a value or a secret');
is(scalar(grep { length > 1600 } split /\n/, logged('sending to node ')), 0, '... or is very long');

# The row fails in a trigger, so that the node's error has a context and no detail.
my $strict = new_target($host, $cluster, 'strict', <<'SQL');
CREATE TABLE person (id int PRIMARY KEY, name text, pin bigint);
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'no entry'; END$$;
CREATE TRIGGER refuse BEFORE INSERT ON person EXECUTE FUNCTION refuse();
ALTER TABLE person ENABLE ALWAYS TRIGGER refuse;
SQL
$host->query(q{SELECT tandem.alter_node('strict', node_group => 'everything')});
$error = $host->fails(
	q{SELECT tandem.copy('strict', tables => '{person}')},
	'P0001',
	qr/no entry.*DETAIL:  PL.pgSQL/s,
	'a job fails on a node');
unlike($error, qr/DETAIL:.*remote SQL command/s, '... and its detail does not have the statement');
like(logged('remote SQL command: '), qr/COPY "public"."person"/, '... but the server log does');
unlike(logged('remote SQL command: '), qr/hidden|87654321/, '... without any value');

done_testing();
