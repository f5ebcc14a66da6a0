# How the soak test judges: by plain queries, and never by the extension's compare.  A check that fails dies.

package TandemTest::Soak::Checks;

use strict;
use warnings;

use Carp     qw(croak);
use Exporter qw(import);

use TandemTest            qw(wait_until);
use TandemTest::Soak::Rig qw(database count @DESTINATIONS);

our @EXPORT_OK = qw(expect watch_seal await_streaming catch_up judge_rows);

sub expect
{
	my ($what, $found, $expected) = @_;

	croak "not true: $what\nexpected: $expected\nfound: $found" if $found ne $expected;
	return count(checks => $what);
}

# Looks at an unrouted database ten times a second.  Each look must find a state that the source has had.
sub watch_seal
{
	my ($name, $looks) = @_;
	my $broken = database($name)->query(join 'SELECT FROM pg_sleep(0.1);', ('SELECT broken_seals();') x $looks);

	croak "$name shows a state that the source never had, in: $broken" if $broken =~ /\S/;
	return count(checks => 'one moment of the source', $looks);
}

# No fault of ours is a reason for a destination to stop, or to need a resync.
sub await_streaming
{
	my $others;

	return wait_until(
		sub { "all destinations to stream, but: $others" },
		sub {
			$others = database('host')->query(q{SELECT target, state, error FROM tandem.destinations WHERE state <> 'streaming'});
			croak "a destination has halted: $others" if $others =~ /^\w+[|](?:stopped|needs_resync|paused)[|]/m;
			return $others eq '';
		});
}

sub catch_up
{
	await_streaming();
	return database('host')->query(q{SELECT tandem.catch_up('s', timeout => '150 s')});
}

# { table => the query that gives a node's rows of it on the source }
sub rows_for
{
	my ($name)  = @_;
	my ($store) = $name =~ /^store(\d)$/;
	my %rows    = map { $_ => "TABLE $_" } qw(account archive bulletin customer document entry product sale seal stock);

	return \%rows if !$store;
	return {
		%rows,
		customer => "SELECT id, store, md5(email) FROM customer WHERE store IN (0, $store)",
		entry    => "SELECT * FROM entry WHERE store IN (0, $store)",
		product  => "SELECT * FROM product WHERE id IN (SELECT product FROM stock WHERE store IN (0, $store))",
		sale     => "SELECT * FROM sale WHERE customer IN (SELECT id FROM customer WHERE store IN (0, $store))"
	};
}

# Each row as a line: its table, its start and its hash.
sub lines_of
{
	my ($name, $rows) = @_;

	return split /\n/, database($name)->query(join ';', map { "SELECT '$_', left(q::text, 50), md5(q::text) FROM ($rows->{$_}) q" } keys %$rows);
}

# The writers must have stopped.
sub judge_rows
{
	catch_up();
	for my $name (@DESTINATIONS)
	{
		my $rows = rows_for($name);
		my %surplus;

		$surplus{$_}-- for lines_of(source => $rows);
		$surplus{$_}++ for lines_of($name => { map { $_ => "TABLE $_" } keys %$rows });
		expect('a destination has exactly its rows', join("\n", map { "$name has $surplus{$_} of $_" } sort grep { $surplus{$_} } keys %surplus), '');
	}
	return;
}

1;
