# Test updates that move rows into or out of a router's selection, with each replica identity and
# with TOASTed values.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);
use Test::More;

my $source = new_host(routing_cluster(), 'source', '')->load_cases('row_filter_moves');
my @tables =
  map { "row_filter_moves.$_" } qw(full_identity region_in_key region_outside_key keyless);
my %stores = map { $_ => new_store($source, $_, 'north', $_) } qw(by_filter by_column masked);

$source->query(<<'SQL');
SELECT tandem.route_by_filter('by_filter', '{row_filter_moves.*}', $$region = 'north'$$);
SELECT tandem.route_by_column('by_column', '{row_filter_moves.*}', 'region');
SELECT tandem.route_by_column('masked', '{row_filter_moves.*}', 'region');
SELECT tandem.map_table('masked', 'row_filter_moves.' || tablename,
  expressions => '{"body": "md5(body)"}')
  FROM pg_tables WHERE schemaname = 'row_filter_moves';
SQL

sub check_rows
{
	my ($when) = @_;

	catch_up($source);
	for my $name (sort keys %stores)
	{
		my $body = $name eq 'masked' ? 'md5(body)' : 'body';

		has_rows(
			$source,
			$stores{$name},
			{
				map { $_ => "SELECT id, region, hits, $body FROM $_ WHERE region = 'north'" }
				  @tables
			},
			"$name $when");
	}
	return;
}

$source->fails(
	q{SELECT tandem.create_stream('s')},
	'55000',
	qr/region_outside_key is too narrow.*column "?region.*full_identity/s,
	'a routing column must be in the replica identity');
stream_to($source, 'full_identity => true', @stores{ sort keys %stores });
is( $source->query(
		q{SELECT relreplident FROM pg_class
		    WHERE relname IN ('region_in_key', 'region_outside_key') ORDER BY relname}
	),
	"d\nf",
	'full_identity changes only the identities that lack a column');
check_rows('after the copy');

$source->run_files('t/cases/row_filter_moves.changes.sql');
check_rows('after the moves');

# The key change has rows 5 and 50 read, by when a later insert has made another row 5.
$source->query(<<'SQL');
SELECT tandem.set_batching('s', target, max_changes => 1) FROM tandem.destinations;
SELECT tandem.pause_stream('s');
UPDATE row_filter_moves.region_in_key SET id = 50 WHERE id = 5;
INSERT INTO row_filter_moves.region_in_key VALUES (5, 'north', 0, 'again');
SELECT tandem.resume_stream('s');
SQL
check_rows('after a row was read ahead of its insert');
is($source->query('SELECT count(*) FROM tandem.exceptions'), 0, 'nothing was skipped');

done_testing();
