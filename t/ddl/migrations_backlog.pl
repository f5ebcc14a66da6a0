# Test that a stream follows all of an application's migrations after a pause, under load and
# without a superuser.  The extension is first in the source, and then in a third database.  If
# PEER_CONFIG names an older version, the second source has that one.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Migrations
  qw(skip_without_migrations migration_files new_server older_peer new_source start_stream
  under_load);
use TandemTest::SchemaChanges qw(is_followed);

skip_without_migrations();

my $new = new_server('new');
my $old = new_server('old');
my @peer = older_peer($new);

for my $place (qw(source third))
{
	my $source = new_source($place eq 'third' && @peer ? new_server('peer', @peer) : $old, $place);
	my ($host, $target) =
	  start_stream($place eq 'source' ? $source : new_database($new, 'host'), $source, $new,
		$place);

	$host->query(q{SELECT tandem.pause_stream('s')});
	is(join("\n", under_load($source, migration_files())),
		'', "with the extension in the $place database, no statement fails on the source");
	$host->query(q{SELECT tandem.resume_stream('s')});
	is_followed($host, $source, $target, '... and the backlog is followed');
	same_data($source, $target, rows_only => 1);
	is($host->query(q{SELECT count(*) FROM tandem.schema_changes WHERE status <> 'done'}),
		0, 'no change is left');
	is($host->query('SELECT count(*) FROM tandem.exceptions'), 0, 'no row has been blamed');
	$host->query(q{SELECT tandem.drop_stream('s')});
}

done_testing();
