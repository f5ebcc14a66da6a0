# Test what a switchover does with streams: the reverse stream's name, settings and tables, a
# stream of some tables, other destinations, and reverse => false.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs       qw(new_target);
use TandemTest::Streams    qw(leftovers);
use TandemTest::Switchover qw(new_server);

my ($old, $new) = map { new_server($_) } qw(old new);
my $STREAMS = q{SELECT stream, source, target
                  FROM tandem.streams LEFT JOIN tandem.destinations USING (stream) ORDER BY 1, 3};
my $TABLES = q{SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_tables
                WHERE schemaname IN ('public', 'theirs')};
my $WRITE = q{INSERT INTO ledger (entry) VALUES ('more')};

sub outcome
{
	my ($database, $sql) = @_;

	return $database->attempt($sql)->{sqlstate} || 'done';
}

# A stream of some tables, with settings of its own.
my $move = TandemTest::Switchover->new(
	'part', $old, $new,
	sql => 'CREATE TABLE stays (id serial PRIMARY KEY); CREATE TABLE log_skipped (id int)',
	own => 'CREATE TABLE theirs (id serial)',
	stream => q{tables => '{ledger, journal, log_*}', exclude => '{log_skipped}',
	            split_after => '77 s', max_retained => '3 GB', full_identity => true,
	            ddl => 'stop', keep_dropped => '2 days', trust_owners => true});
my $SETTINGS = 'SELECT split_after, merge_within, max_retained, full_identity, ddl, keep_dropped,
                       trust_owners FROM tandem.streams';
my $settings = $move->host->query($SETTINGS);
my ($source, $target) = ($move->source, $move->target);

$move->switch_over;
is($move->host->query($SETTINGS), $settings, "the reverse stream has the stream's settings");
is(outcome($source, "INSERT INTO $_ DEFAULT VALUES"), 'done', "the old side's $_ is not fenced")
  for qw(stays log_skipped);
is(outcome($source, $WRITE), '25006', "... as the stream's tables are");
$target->query("$WRITE; INSERT INTO theirs DEFAULT VALUES; CREATE TABLE log_new AS SELECT 1 AS id");
$move->catch_up;
is( $source->query($TABLES),
	'journal ledger log_new log_skipped stays',
	'the way back carries what the patterns select');
$move->switch_over;
is($source->query('SELECT entry FROM ledger; TABLE log_new; TABLE stays'),
	"more\n1\n1", '... and can be taken');
is(outcome($target, 'UPDATE theirs SET id = 2'), 'done', "... with the new side's table left open");
$move->drop_streams;

# A stream of all tables, into a database that has some of its own.
$move = TandemTest::Switchover->new(
	'own', $old, $new,
	own =>
	  q{CREATE TABLE "Their.*" (id serial); CREATE SCHEMA theirs; CREATE TABLE theirs.t (id int);
	         INSERT INTO "Their.*" DEFAULT VALUES});
($source, $target) = ($move->source, $move->target);
for my $way (qw(there back there))
{
	$move->switch_over;
	$move->source->query($WRITE);
	is(outcome($target, 'UPDATE "Their.*" SET id = id + 1; DELETE FROM theirs.t'),
		'done', "after the way $way, the new side's keyless tables can be updated");
	$move->catch_up;
	is($source->query($TABLES), 'journal ledger', '... and have not gone to the old side');
}
is($source->query('SELECT count(*) FROM ledger'), 3, "... as the stream's rows have");
$move->drop_streams;

# Other destinations.
$move = TandemTest::Switchover->new('many', $old, $new);
($source, $target) = ($move->source, $move->target);

my $host = $move->host;
my $mirror = new_target($host, $new, 'mirror');

$host->query(q{SELECT tandem.add_destination('s', 'mirror')});
$move->switch_over;
is($host->query($STREAMS), "s|local|mirror\ns_reverse|new|local", 'another destination stays');
$target->query($WRITE);
$move->catch_up;
$host->query(q{SELECT tandem.catch_up('s')});
is($mirror->query('SELECT entry FROM ledger'), 'more', '... and gets the writes of the new side');
is($move->switch_over->{reverse_stream}, 's_2', 'a name that is taken gets a number');
$source->query($WRITE);
$host->query(q{SELECT tandem.catch_up('s')});
$move->catch_up;
is($_->query('SELECT count(*) FROM ledger'), 2, $_->name . ' follows the old side again')
  for $mirror, $target;
$move->drop_streams;

# No way back.
$move = TandemTest::Switchover->new('final', $old, $new);
($host, $source, $target) = ($move->host, $move->source, $move->target);
$source->query($WRITE);
is($move->switch_over(reverse => 'false')->{reverse_stream}, '',
	'reverse => false names no stream');
is($host->query($STREAMS), '', '... and leaves none');
is(leftovers($target), '', '... nor anything on the new side');
is(leftovers($source), 'tandem_meta', '... and only the fence on the old');
is($target->query("$WRITE RETURNING id"), 2, 'the new side takes writes');
is(outcome($source, $WRITE), '25006', '... and the old does not');
$host->query(q{SELECT tandem.unfence('local')});
is(outcome($source, $WRITE), 'done', '... until it is unfenced');

done_testing();
