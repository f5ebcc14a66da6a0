# Test concurrent calls of tandem.alter_stream().  None may undo another.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host is_in_sync);

my $cluster = new_cluster('main', wal_level => 'logical', max_worker_processes => 16);
my @TABLES = qw(a b c d);
my $source = new_host($cluster, 'source', join ';',
	map { "CREATE TABLE $_ (id int PRIMARY KEY); INSERT INTO $_ VALUES (1)" } @TABLES);
my $target = new_target($source, $cluster, 'target');

$source->query(
	q{SELECT tandem.create_stream('s', '{a,b}');
	  SELECT tandem.add_destination('s', 'target', workers => 1)}
);

my $PUBLISHED = q{SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_publication_tables};

sub call
{
	my ($arguments) = @_;

	return "SELECT tandem.alter_stream('s', $arguments)";
}

# All the calls read the stream before any changes it.  Returns the arguments of those that are told
# to call again.
sub at_once
{
	my @arguments = @_;
	my $locker = $source->session;
	my @losers;

	$locker->query('BEGIN; SELECT FROM tandem.stream FOR NO KEY UPDATE');

	my %calls = map { $_ => $source->background(call($_)) } @arguments;

	$source->wait_for(
		q{SELECT count(*) FROM pg_stat_activity
		    WHERE backend_type = 'pg_tandem call' AND wait_event_type = 'Lock'},
		scalar @arguments);
	$locker->finish;
	for my $arguments (@arguments)
	{
		my $result = $calls{$arguments}->finish;

		next if $result->{ok};
		like(
			$result->{err},
			qr/40001: stream "s" was just altered by another session\nHINT:  Call again/,
			'a call that loses says so');
		push @losers, $arguments;
	}
	return @losers;
}

is(scalar at_once(q{split_after => '7 s'}, q{merge_within => '2 s'}, q{max_retained => '1 GB'}),
	0, 'thresholds are altered side by side');
is( $source->query('SELECT split_after, merge_within, max_retained FROM tandem.streams'),
	'00:00:07|00:00:02|1073741824',
	'and each holds');

my %ALONE = (
	q{add_tables => '{c}'} => 'a b c',
	q{add_tables => '{d}'} => 'a b d',
	q{drop_tables => '{b}'} => 'a');
my @losers = at_once(sort keys %ALONE);

is(scalar @losers, 2, 'of three changes to the tables, one wins');
delete @ALONE{@losers};
is($source->query($PUBLISHED), join('', values %ALONE), 'and the others have no effect');
$source->query(call($_)) for @losers;
is($source->query($PUBLISHED), 'a c d', 'called again, all three hold');

$source->query(join ';', map { "INSERT INTO $_ VALUES (2)" } qw(a c d));
is_in_sync($source, $source, $target, 'the destination follows the tables that were added');

done_testing();
