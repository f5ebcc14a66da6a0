# Test a stream whose application keeps making, filling, indexing and dropping work tables.  The
# destination must never stop, and catch_up() must return while that goes on.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host catch_up);

my $home = new_cluster('home', max_worker_processes => 16);
my $shop = new_cluster('shop', wal_level => 'logical');
my $host = new_host($home, 'host');

# Some of the tables are gone at once, and others last for long enough to be loaded.
my $source = new_target($host, $shop, 'shop', <<'SQL');
CREATE TABLE kept (id serial PRIMARY KEY);
CREATE PROCEDURE churn() LANGUAGE plpgsql AS $$
DECLARE
	n int;
BEGIN
	WHILE NOT EXISTS (SELECT FROM kept WHERE id < 0) LOOP
		INSERT INTO kept DEFAULT VALUES RETURNING id INTO n;
		EXECUTE format('CREATE TABLE work_%s (id serial PRIMARY KEY, v text)', n);
		COMMIT;
		EXECUTE format('INSERT INTO work_%s (v) SELECT generate_series(1, 20)', n);
		COMMIT;
		EXECUTE format('CREATE INDEX ON work_%s (v)', n);
		COMMIT;
		EXECUTE format('DROP TABLE IF EXISTS "work_%s"', n - 2 - n % 2 * 10);
		COMMIT;
		PERFORM pg_sleep(0.1);
	END LOOP;
END $$
SQL

for my $mode (qw(follow stop))
{
	my $target = new_target($host, $home, $mode);

	$host->query("SELECT tandem.create_stream('s', source => 'shop', ddl => '$mode')");

	my $application = $source->background('CALL churn()');

	$source->wait_for('SELECT count(*) > 3 FROM kept');
	$host->query("SELECT tandem.add_destination('s', '$mode')");
	for my $round (1 .. 2)
	{
		my $table = "lasting_${mode}_$round";

		$source->query("CREATE TABLE $table (id int PRIMARY KEY); INSERT INTO $table VALUES (1)");

		my $newest = $source->query('SELECT max(id) FROM kept');

		catch_up($host);
		is($target->query("SELECT count(*) FROM $table, kept WHERE kept.id = $newest"),
			1, "$mode: catch_up returns with a new table and the other rows");
	}
	$source->query('INSERT INTO kept VALUES (-1)');
	is($application->finish->{sqlstate}, '', "$mode: no statement of the application fails");
	catch_up($host);

	# With ddl => 'stop', the target keeps the dropped tables, and gets no later index.
	if ($mode eq 'follow')
	{
		same_data($source, $target, rows_only => 1, definitions => 1);
	}
	else
	{
		my $rows = $source->query(<<'SQL');
SELECT string_agg(format('SELECT %L, t::text FROM %I t', tablename, tablename), ' UNION ALL ')
  FROM pg_tables WHERE schemaname = 'public'
SQL
		is( $target->query("$rows ORDER BY 1, 2"),
			$source->query("$rows ORDER BY 1, 2"),
			"$mode: the tables that are left have their rows");
	}
	$host->query(q{SELECT tandem.drop_stream('s')});
	$source->query('TRUNCATE kept');
}

done_testing();
