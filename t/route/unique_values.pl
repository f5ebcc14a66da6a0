# Test a row that moves to a node with a TOASTed value, and later takes over another row's unique
# value.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Streams qw(catch_up new_host wait_for_state);
use TandemTest::Routes  qw(routing_cluster new_store has_rows);

my $source = new_host(routing_cluster(), 'source', <<'SQL');
CREATE TABLE member (store text, id int, badge int UNIQUE, photo text, PRIMARY KEY (store, id));
ALTER TABLE member ALTER photo SET STORAGE EXTERNAL;
INSERT INTO member SELECT CASE n % 2 WHEN 0 THEN 'north' ELSE 'south' END, n, n, repeat('x', 5000)
  FROM generate_series(1, 4) n;
CREATE TABLE plain (store text NOT NULL, id int PRIMARY KEY, photo text);
CREATE UNIQUE INDEX routed ON plain (id, store);
ALTER TABLE plain REPLICA IDENTITY USING INDEX routed;
SELECT tandem.route_by_column('stores', '{member,plain}', 'store');
SQL
my $store = new_store($source, 'north', 'north');
my %NORTH = (member => q{SELECT * FROM member WHERE store = 'north'});

# Each change is a batch, and all three are made before the first is applied.
sub move_and_take_over
{
	my ($mover, $holder) = @_;

	return $source->query(<<"SQL");
SELECT tandem.pause_stream('s');
UPDATE member SET store = 'north' WHERE id = $mover;
UPDATE member SET badge = -badge WHERE id = $holder;
UPDATE member SET badge = $holder WHERE id = $mover;
SELECT tandem.resume_stream('s')
SQL
}

like(
	$source->attempt(q{SELECT tandem.create_stream('s')})->{err},
	qr/\A(?!.*plain).*WARNING.*public\.member.*unique index.*HINT: +Pass full_identity/s,
	'a stream warns of the table that can clash, and gives the cure');
$source->query(
	q{SELECT tandem.add_destination('s', 'north'), tandem.set_batching('s', max_changes => 1)});
move_and_take_over(1, 2);
ok(wait_for_state($source, $store, 'stopped'), 'a clash stops the destination');
$source->query(q{SELECT tandem.resync('s', 'north')});
has_rows($source, $store, \%NORTH, '... until it is resynced');

$source->query(q{SELECT tandem.alter_stream('s', full_identity => true)});
catch_up($source);
is( $source->query(
		q{SELECT relreplident FROM pg_class WHERE relname IN ('member', 'plain') ORDER BY relname}),
	"f\ni",
	'full_identity changes that table alone');
move_and_take_over(3, 4);
catch_up($source);
has_rows($source, $store, \%NORTH, '... and then nothing clashes');

done_testing();
