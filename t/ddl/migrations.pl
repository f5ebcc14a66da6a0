# Test that a stream follows an application's migrations one by one, under load and without a
# superuser, and that none costs more than it must.  The extension is in a third database.  If
# PEER_CONFIG names an older version, the source has that one.

use strict;
use warnings;

use File::Basename          qw(basename);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs qw(last_job);
use TandemTest::Migrations
  qw(skip_without_migrations migration_files marked_method new_server older_peer new_source
  start_stream under_load);
use TandemTest::SchemaChanges qw(is_followed);

skip_without_migrations();

my $new = new_server('new');
my $old = new_server('old', log_line_prefix => '@%u@ ', older_peer($new));
my $source = new_source($old, 'app');

$source->query(q{ALTER ROLE mover SET log_statement = 'all'});

my ($host, $target) = start_stream(new_database($new, 'host'), $source, $new, 'app');

is_followed($host, $source, $target, 'the first load');

# Returns the application's tables that we have read, from an offset of the source's log.
sub tables_read
{
	my ($offset) = @_;
	my $table = qr/"?(?:public|reporting|billing|archive)"?\."?\w+"?/;
	my %tables = map { $_ => 1 } map { /\b(?:FROM|JOIN|COPY)\s+(?:ONLY\s+)?($table)/g }
	  grep { /\A\@mover@ LOG/ } split /^(?=@\w*@ )/m, slurp_file($old->logfile, $offset);

	return join ' ', sort keys %tables;
}

like(tables_read(0), qr/\baccounts\b/, "... shows in the source's log");

# Returns the changes after a moment whose method is dearer than the marked one.  The marks overlook
# two things that are for the background: the owner of a new schema, and the check that DETACH
# PARTITION CONCURRENTLY leaves on its table.
sub dearer_changes
{
	my ($since, $method) = @_;

	return $host->query(<<"SQL");
SELECT method, object, statement FROM tandem.schema_changes
 WHERE happened_at > '$since' AND CASE method
   WHEN 'resync' THEN '$method' <> 'resync'
   WHEN 'background' THEN '$method' = 'in_order'
    AND statement !~ '^ALTER SCHEMA .* OWNER TO| events_p2025_02_happened_on_check' END
SQL
}

for my $file (migration_files())
{
	my $name = basename($file, '.sql');
	my $method = marked_method($file);
	my ($job, $mark, $offset) = (last_job($host), $host->query('SELECT now()'), -s $old->logfile);

	is(join("\n", under_load($source, $file)), '', "$name: no statement fails on the source");

	# The next migration would only fail for the same reason.
	is_followed($host, $source, $target, '... and it is followed') or last;
	is(dearer_changes($mark, $method), '', "... by no dearer method than $method");
	if ($method eq 'in_order' || $method eq 'background')
	{
		is(last_job($host), $job, '... without a job');
		is(tables_read($offset), '', '... and without reading a row of the source');
	}
	elsif (last_job($host) != $job)
	{
		isnt(tables_read($offset), '', "... by a job, which shows in the source's log");
	}
}

same_data($source, $target, rows_only => 1);
is($host->query(q{SELECT count(*) FROM tandem.schema_changes WHERE status <> 'done'}),
	0, 'no change is left');
is($host->query('SELECT count(*) FROM tandem.exceptions'), 0, 'no row has been blamed');

done_testing();
