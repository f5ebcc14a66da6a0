# Test the ways to name a node and to connect to it, and the errors when it cannot be reached.

use strict;
use warnings;

use IO::Socket::UNIX;
use PostgreSQL::Test::Utils ();
use TandemTest;
use TandemTest::Jobs qw(copy_to is_untouched wait_for_no_processes);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');
my $target = new_database($cluster, 'target');
my $sockets = PostgreSQL::Test::Utils::tempdir_short();

$source->query('CREATE TABLE items AS SELECT 1 AS id');
$source->fails(
	q{BEGIN; CREATE EXTENSION pg_tandem; SELECT tandem.copy('local')},
	'25001',
	qr/the extension.*COMMIT/s,
	'an uncommitted extension');
$source->query('CREATE EXTENSION pg_tandem');

my $conninfo = literal($target->conninfo);
$source->fails(
	"BEGIN; SELECT tandem.add_node('target', $conninfo); SELECT tandem.copy('target')",
	'25001',
	qr/node "target".*COMMIT/s,
	'an uncommitted node');
$source->add_node(target => $target);
$source->fails(
	"BEGIN; SAVEPOINT s; SELECT tandem.alter_node('target', $conninfo); RELEASE s; "
	  . "SELECT tandem.copy('target')",
	'25001',
	qr/node "target".*COMMIT/s,
	'an uncommitted change to one');

$source->add_node(nowhere => $target->with(host => $sockets));
$source->fails(
	q{SELECT tandem.copy('nowhere')},
	'08001', qr/node "nowhere".*\Q$sockets\E.*alter_node/s,
	'a wrong host');
$source->fails(
	q{SELECT tandem.copy('target', source => 'nowhere')},
	'08001',
	qr/node "nowhere"/,
	'... of the source');
is($source->query(q{SELECT level, object FROM tandem.preflight('nowhere')}),
	'error|nowhere', '... is a row of preflight');

$source->add_node(misspelt => $target->with(dbname => 'tagret'));
$source->fails(
	q{SELECT tandem.copy('misspelt')},
	'08001',
	qr/database "tagret" does not exist.*Create the database/s,
	'a wrong database');
like(
	$source->query(q{SELECT problem FROM tandem.preflight('nowhere')}),
	qr/\Acould not connect to node "nowhere"\. Connection to server [^\n\t]*\z/,
	'preflight gives the cause on one line');
ok(is_untouched($target), 'none of these wrote anything');

# A server that takes the connection and never answers.
my $listener = IO::Socket::UNIX->new(Local => "$sockets/.s.PGSQL." . $cluster->port, Listen => 5)
  or BAIL_OUT("listen: $!");
$source->add_node(mute => $target->with(host => $sockets, connect_timeout => 3600));
for my $function (qw(copy preflight))
{
	my $call = $source->background("SELECT tandem.$function('mute')");
	my $peer = $listener->accept;

	is($call->signal('INT')->finish->{sqlstate},
		'57014', "Ctrl-C ends a $function that is connecting");
	ok(wait_for_no_processes($source), '... and leaves no process');
}
$source->add_node(slow => $target->with(host => $sockets, connect_timeout => 1));
$source->fails(
	q{SELECT tandem.copy('slow')},
	'08001',
	qr/did not answer within 1 second/,
	'connect_timeout is kept');

my ($host, $port) = ($cluster->host, $cluster->port);
$source->add_node(second => $target->with(host => "$sockets/absent,$host"));
is($source->query(q{SELECT count(*) FROM tandem.preflight('second')}),
	0, 'of several hosts, one that refuses is passed over');

my $odd = new_database($cluster, q{it's a=b \\ "db"});
$source->add_node('Odd "node"; --' => $odd);
$source->query(q{SELECT tandem.copy('Odd "node"; --')});
is($odd->query('TABLE items'), 1, 'the names of nodes and databases are data');
$source->query(q{SELECT tandem.copy('target', source => 'Odd "node"; --')});
is($target->query('TABLE items'), 1, '... on both sides');

my $by_uri = new_database($cluster, 'by_uri');
$source->query("SELECT tandem.add_node('by_uri', 'postgresql:///by_uri?host=$host&port=$port')");
copy_to($source, $by_uri);
same_data($source, $by_uri, name => 'a URI reaches a node, as the calling role');

my $by_fdw = new_database($cluster, 'by_fdw');
$source->query(<<"SQL");
CREATE EXTENSION postgres_fdw;
CREATE SERVER by_fdw FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '$host',
  port '$port', dbname 'by_fdw', fetch_size '5');
SQL
$source->fails(
	q{SELECT tandem.copy('by_fdw')},
	'42704',
	qr/no user mapping/,
	'a server of postgres_fdw needs a user mapping');
$source->query(q{CREATE USER MAPPING FOR PUBLIC SERVER by_fdw OPTIONS (user 'postgres')});
copy_to($source, $by_fdw);
same_data($source, $by_fdw, name => '... and then is a node');
$source->fails(
	q{SELECT tandem.drop_node('by_fdw')},
	'42809',
	qr/DROP SERVER/,
	'... that is not ours to drop');

done_testing();
