# Test random changes and moves on a chain of parent routers: region, shop, sale and line.
#
# A row whose column "never" is 1 or 2 must at no time reach that store, because it only refers to
# rows with the same value.  A trigger on each store records every row that arrives.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);
use Test::More;

my $SEED = $ENV{SEED} // 1;
my $ROUNDS = 4;
my @TABLES = qw(region shop sale line);

my $tables = <<'SQL';
CREATE TABLE region (id int PRIMARY KEY, never int, up int, secret text, note text);
CREATE TABLE shop (id int PRIMARY KEY, never int, up int REFERENCES region
  ON UPDATE CASCADE ON DELETE CASCADE, secret text, note text);
CREATE TABLE sale (id int PRIMARY KEY, never int, up int REFERENCES shop ON UPDATE CASCADE ON DELETE
  SET NULL, secret text, note text);
CREATE TABLE line (id int PRIMARY KEY, never int, up int, secret text, note text)
  PARTITION BY HASH (id);
CREATE TABLE line_0 PARTITION OF line FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE line_1 PARTITION OF line FOR VALUES WITH (MODULUS 2, REMAINDER 1);
ALTER TABLE sale ALTER note SET STORAGE EXTERNAL;
SQL

# An id is congruent to its row's "never", so that a line without a sale stays in its class too.
my $source = new_host(routing_cluster(), 'source', $tables . <<'SQL');
CREATE FUNCTION pick(n int) RETURNS int LANGUAGE sql AS 'SELECT floor(random() * n)::int';
CREATE PROCEDURE churn(seed float8, steps int, inserts_only boolean) LANGUAGE plpgsql AS $$
DECLARE
  names text[] := '{region,shop,sale,line}';
  sizes int[] := '{4,8,16,32}';
BEGIN
  PERFORM setseed(seed);
  FOR step IN 1..steps LOOP
    DECLARE
      level int := 1 + pick(4);
      never int := pick(3);
      id int := 3 * pick(sizes[level]) + never;
      other int := 3 * pick(sizes[level]) + never;
      up int := CASE WHEN level > 1 THEN 3 * pick(sizes[level - 1]) + never
        ELSE nullif(1 + pick(2), never) END;
      action int := CASE WHEN inserts_only THEN 0 ELSE pick(12) END;
    BEGIN
      EXECUTE format(CASE
        WHEN action < 5 THEN $q$INSERT INTO %I
          VALUES ($1, $2, $3, 'secret ' || $5, repeat(md5($5::text), 1 + $5 %% 2 * 99))$q$
        WHEN action < 8 THEN 'UPDATE %I SET up = $3 WHERE id = $1'
        WHEN action < 10 THEN $q$UPDATE %I SET secret = 'secret ' || $5 WHERE id = $1$q$
        WHEN action < 11 THEN 'UPDATE %I SET id = $4 WHERE id = $1'
        ELSE 'DELETE FROM %I WHERE id = $1' END, names[level]) USING id, never, up, other, step;
    EXCEPTION WHEN unique_violation OR foreign_key_violation THEN
      NULL;
    END;
    IF pick(4) = 0 THEN
      COMMIT;
    END IF;
  END LOOP;
END $$;
CALL churn(0, 600, true);
SELECT tandem.route_by_column('stores', '{region}', 'up');
SELECT tandem.route_by_parent('stores', '{shop}', 'region');
SELECT tandem.route_by_parent('stores', '{sale}', 'shop');
SELECT tandem.route_by_parent('stores', '{line}', 'sale', '{up}');
SELECT tandem.map_table('stores', name, expressions => '{"secret": "md5(secret)"}')
  FROM unnest('{region,shop,sale,line}'::text[]) name;

-- Whatever the seed, each store has something in each table.
INSERT INTO region VALUES (-1, 0, 1, 'secret', ''), (-2, 0, 2, 'secret', '');
INSERT INTO shop SELECT id, 0, id, 'secret', '' FROM region WHERE id < 0;
INSERT INTO sale SELECT * FROM shop WHERE id < 0;
INSERT INTO line SELECT * FROM shop WHERE id < 0;
SQL
my %stores = map { $_ => new_store($source, "store$_", $_) } 1, 2;

$_->query(($tables =~ s/ REFERENCES [^,]*//gr) . <<'SQL') for values %stores;
CREATE TABLE arrived (never int, secret text);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN INSERT INTO public.arrived VALUES (NEW.never, NEW.secret); RETURN NEW; END';
SELECT
  format('CREATE TRIGGER audit BEFORE INSERT OR UPDATE ON %I FOR EACH ROW EXECUTE FUNCTION audit()',
  name),
       format('ALTER TABLE %I ENABLE ALWAYS TRIGGER audit', name)
  FROM unnest('{region,shop,sale,line_0,line_1}'::text[]) name \gexec
SQL

sub check_rows
{
	my ($when) = @_;

	catch_up($source);
	for my $id (1, 2)
	{
		my $parents = $id;
		my %queries;

		for my $table (@TABLES)
		{
			$queries{$table} =
			  "SELECT id, never, up, md5(secret), note FROM $table WHERE up IN ($parents)";
			$parents = "SELECT id FROM $table WHERE up IN ($parents)";
		}
		has_rows($source, $stores{$id}, \%queries, "store $id $when, with seed $SEED");
	}
	return;
}

sub churn
{
	my ($round) = @_;

	return 'CALL churn(' . (($SEED * 100 + $round) % 9973 / 9973) . ', 500, false)';
}

stream_to($source, 'full_identity => true');

# The stores join while the source is being written.
my $writer = $source->background(churn(0));
$source->query(
	"SELECT tandem.add_destination('s', 'store$_', if_exists => 'truncate', workers => 1)")
  for 1, 2;
ok($writer->finish->{ok}, 'the load runs');
check_rows('after joining');

$source->query(q{SELECT tandem.set_batching('s', 'store2', mode => 'row', max_changes => 20)});
for my $round (1 .. $ROUNDS)
{
	# With a backlog, the source's present is far ahead of the changes.
	$source->query($round % 2
		? churn($round)
		: "SELECT tandem.pause_stream('s'); "
		  . churn($round)
		  . "; SELECT tandem.resume_stream('s')");
	check_rows("after round $round");
}

for my $id (1, 2)
{
	is( $stores{$id}->query(
			"SELECT count(*) > 100, count(*) FILTER (WHERE never = $id),
			   count(*) FILTER (WHERE secret !~ '^[0-9a-f]{32}\$') FROM arrived"
		),
		't|0|0',
		"no foreign row and no unmasked value ever arrived at store $id");
}

done_testing();
