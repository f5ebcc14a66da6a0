# The checks of the soak test.  They use plain queries, and never the extension's compare.  A
# check that fails dies.

package TandemTest::Soak::Checks;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);

use TandemTest                qw(wait_until);
use TandemTest::SchemaChanges qw(definition_differences unfinished_indexes);
use TandemTest::Soak::Setup   qw(database count @DESTINATIONS);

our @EXPORT_OK = qw(expect watch_checksums wait_for_streaming catch_up check_destinations);

sub expect
{
	my ($what, $found, $expected) = @_;

	croak "not true: $what\nexpected: $expected\nfound: $found" if $found ne $expected;
	return count(checks => $what);
}

# Reads a database that gets all rows, ten times a second.  Each time its tables must agree with
# their checksums, which shows that the source once had that state.
sub watch_checksums
{
	my ($name, $looks) = @_;
	my $broken = database($name)
	  ->query(join 'SELECT FROM pg_sleep(0.1);', ('SELECT wrong_checksums();') x $looks);

	croak "$name shows a state that the source never had, in: $broken" if $broken =~ /\S/;
	return count(checks => 'one moment of the source', $looks);
}

# Waits until all destinations are streaming.  None of the faults is a reason for one to stop or
# to need a resync, so that is an error.
sub wait_for_streaming
{
	my $others;

	return wait_until(
		sub { "all destinations to stream, but: $others" },
		sub {
			$others =
			  database('host')
			  ->query(
				q{SELECT target, state, error FROM tandem.destinations WHERE state <> 'streaming'});
			croak "a destination has halted: $others"
			  if $others =~ /^\w+[|](?:stopped|needs_resync|paused)[|]/m;
			return $others eq '';
		});
}

sub catch_up
{
	wait_for_streaming();
	return database('host')->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
}

# Returns { table => the query on the source that gives the rows that this node must have }.
sub rows_for
{
	my ($name) = @_;
	my ($store) = $name =~ /^store(\d)$/;
	my %rows = map { $_ => "TABLE $_" } split /\n/, database('source')->query(
		q{SELECT oid::regclass FROM pg_class WHERE relkind IN ('r', 'p') AND NOT relispartition
		     AND relnamespace IN ('public'::regnamespace, 'app'::regnamespace)});

	return \%rows if !$store;
	return {
		%rows,
		'app.memo' => "SELECT * FROM app.memo WHERE store IN (0, $store)",
		customer => "SELECT id, store, md5(email) FROM customer WHERE store IN (0, $store)",
		entry => "SELECT * FROM entry WHERE store IN (0, $store)",
		product => "SELECT * FROM product
		     WHERE id IN (SELECT product FROM stock WHERE store IN (0, $store))",
		sale => "SELECT * FROM sale
		     WHERE customer IN (SELECT id FROM customer WHERE store IN (0, $store))"
	};
}

# Returns a line for each row, with its table, the start of its text and its hash.
sub lines_of
{
	my ($name, $rows) = @_;

	return split /\n/,
	  database($name)
	  ->query(join ';',
		map { "SELECT '$_', left(q::text, 50), md5(q::text) FROM ($rows->{$_}) q" } keys %$rows);
}

# Checks that each destination has exactly its rows and definitions.  The writers must have stopped.
# A store lacks some foreign keys, so only its schema "app" is dumped.
sub check_destinations
{
	catch_up();
	for my $name (@DESTINATIONS)
	{
		my $rows = rows_for($name);
		my %surplus;

		$surplus{$_}-- for lines_of(source => $rows);
		$surplus{$_}++ for lines_of($name => { map { $_ => "TABLE $_" } keys %$rows });
		expect(
			'a destination has exactly its rows',
			join("\n",
				map { "$name has $surplus{$_} of $_" } sort grep { $surplus{$_} } keys %surplus),
			'');
		expect(
			"a destination has the source's definitions",
			join(
				"\n",
				map { "$name: $_" } unfinished_indexes(database($name)),
				definition_differences(
					database('source'), database($name), $name eq 'whole' ? undef : 'app')),
			'');
	}
	return;
}

1;
