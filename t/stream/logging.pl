# Test that a stream's worker logs each error that stops a destination or makes it retry or skip,
# with the destination and the remote statement, and that DEBUG2 traces its batches.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Split   qw(take_down bring_up);
use TandemTest::Streams qw(new_host catch_up wait_for_state);

my $cluster = new_cluster('main', wal_level => 'logical');
my $TABLE = 'CREATE TABLE item (id int PRIMARY KEY);';
my $source =
  new_host($cluster, 'source', "$TABLE ALTER DATABASE source SET log_min_messages = debug2");
my $target = new_target($source, $cluster, 'target', "$TABLE ALTER TABLE item ADD CHECK (id > 0)");
my $SUBJECT = qr/pg_tandem stream "s": destination "target"/;

# Waits for the log to have a matching message, and returns it with its detail, hint and context.
sub logged
{
	my ($pattern) = @_;
	my $message;

	wait_until(
		"a log message like $pattern",
		sub {
			($message) = slurp_file($cluster->logfile) =~
			  /($pattern.*\n(?:\t.*\n|.* (?:DETAIL|HINT|CONTEXT):  .*\n)*)/;
		});
	return $message;
}

$source->query(<<'SQL');
SELECT tandem.create_stream('s', split_after => '0');
SELECT tandem.add_destination('s', 'target', copy => false);
INSERT INTO item VALUES (1), (2), (3)
SQL
ok(logged(qr/DEBUG:  $SUBJECT committed 3 changes, up to \w+\/\w+/), 'DEBUG2 shows each batch');

$source->query('INSERT INTO item VALUES (-1)');
wait_for_state($source, $target, 'stopped');
like(
	logged(qr/LOG:  $SUBJECT stops: /),
	qr/item_id_check.*CONTEXT: .*remote SQL command: .*INSERT/s,
	'a stop is logged with its remote statement');
unlike(
	$source->query('SELECT error FROM tandem.destinations'),
	qr/remote SQL command/,
	'... which the view leaves out');

$source->query(<<'SQL');
SELECT tandem.on_error('s', 'retry', max_retries => 1, delay => '10 ms');
SELECT tandem.resume_stream('s')
SQL
like(logged(qr/LOG:  $SUBJECT will retry a transaction/),
	qr/item_id_check/, 'a retry by a rule is logged');
wait_for_state($source, $target, 'stopped');

$source->query(
	q{SELECT tandem.on_error('s', 'skip_transaction'); SELECT tandem.resume_stream('s')});
like(logged(qr/LOG:  $SUBJECT skips a transaction/),
	qr/item_id_check/, 'a skipped transaction is logged');
catch_up($source);

take_down($target);
$source->query('INSERT INTO item VALUES (4)');
like(logged(qr/LOG:  $SUBJECT will retry: /), qr/node "target"/, 'a target that is down is logged');
my ($recurring) = logged(qr/DEBUG:  $SUBJECT will retry: /) =~ /DEBUG:  (.*)/;
my $times = () = slurp_file($cluster->logfile) =~ /LOG:  \Q$recurring\E\n/g;
is($times, 1, 'the same error is not logged at every retry');
bring_up($target);
catch_up($source);
is($target->query('SELECT array_agg(id ORDER BY id) FROM item'), '{1,2,3,4}', 'the stream goes on');

done_testing();
