# Test that a new router or mask applies to every change that is committed after it.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host catch_up);

my $cluster = new_cluster('main', wal_level => 'logical');
my $TABLE = 'CREATE TABLE client (id int PRIMARY KEY, card text, note text);';
my $source = new_host($cluster, 'source', $TABLE);
my $target = new_target($source, $cluster, 'store', $TABLE . <<'SQL');
CREATE TABLE seen (row text);
CREATE FUNCTION see() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen VALUES (NEW); RETURN NEW; END';
CREATE TRIGGER see BEFORE INSERT OR UPDATE ON client FOR EACH ROW EXECUTE FUNCTION see();
ALTER TABLE client ENABLE ALWAYS TRIGGER see
SQL

$source->query(<<'SQL');
SELECT tandem.alter_node('store', node_group => 'stores');
SELECT tandem.create_stream('s', full_identity => true);
SELECT tandem.add_destination('s', 'store')
SQL

for my $case (
	[
		q{map_table('stores', 'client', expressions => '{"card": "left(card, 1)"}')},
		q{1, 'secret', 'a'},
		'a first mask'
	],
	[
		q{map_table('stores', 'client', exclude_columns => '{card, note}')},
		q{2, 'b', 'secret'},
		'a mapping that hides more'
	],
	[ q{route_by_filter('stores', '{client}', 'id < 100')}, q{999, 'c', 'c'}, 'a first router' ])
{
	my ($call, $row, $name) = @$case;

	catch_up($source);
	$source->query("SELECT tandem.$call; INSERT INTO client VALUES ($row)");
	catch_up($source);
	is($target->query(q{SELECT * FROM seen WHERE row ~ 'secret|999'; TRUNCATE seen}),
		'', "$name holds for the very next change");
}
is($target->query('SELECT array_agg(id ORDER BY id) FROM client'), '{1,2}',
	'the node has its rows');

done_testing();
