# Test that a switchover brings what a stream does not carry, there and back: sequences,
# materialized views, large objects and unlogged tables.  No pooler takes part.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs       qw(unblock);
use TandemTest::Switchover qw(new_server);

my $move =
  TandemTest::Switchover->new('shop', new_server('old'), new_server('new'), sql => <<'SQL');
CREATE SEQUENCE falling INCREMENT -1;
CREATE SEQUENCE unused START 50;
CREATE SEQUENCE cached CACHE 20;
CREATE TABLE "Odd.*""Name" (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
CREATE TABLE event (id bigserial PRIMARY KEY) PARTITION BY HASH (id);
CREATE TABLE event_0 PARTITION OF event FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE event_1 PARTITION OF event FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM event;
CREATE MATERIALIZED VIEW doubled AS SELECT 2 * count AS count FROM total;
CREATE MATERIALIZED VIEW empty AS TABLE event WITH NO DATA;
CREATE UNLOGGED TABLE cache (id serial PRIMARY KEY, note text);
INSERT INTO cache (note) VALUES ('goes'), ('changes');
SELECT lo_from_bytea(7000, 'goes'), lo_from_bytea(7100, 'changes');
SQL
my $ACCEPT = q{'{large_objects, unlogged_tables}'};

for my $round (1 .. 3)
{
	my ($source, $target) = ($move->source, $move->target);

	$source->query(<<"SQL");
INSERT INTO event SELECT FROM generate_series(1, 10);
REFRESH MATERIALIZED VIEW total;
REFRESH MATERIALIZED VIEW doubled;
DELETE FROM cache WHERE note = 'goes';
UPDATE cache SET note = note || $round;
INSERT INTO cache (note) VALUES ('goes');
SELECT lo_unlink(7000 + $round - 1), lo_from_bytea(7000 + $round, 'goes');
SELECT lo_put(7100, 0, '$round');
SQL

	# Sequences move up to the last moment.
	my ($call, $blocker) = $move->start_until('closing', accept => $ACCEPT);

	$source->query(<<"SQL");
INSERT INTO "Odd.*""Name" DEFAULT VALUES;
SELECT nextval('falling'), nextval('cached');
SQL
	unblock($blocker);

	my $result = $call->finish;

	ok($result->{ok}, "switchover $round works") or diag($result->{err});
	same_data($source, $target, name => '... and the two sides are the same');
	$move->turn;
	is($target->query(q{INSERT INTO "Odd.*""Name" DEFAULT VALUES RETURNING id}),
		2 * $round, '... and the next key is the next number');
	is($target->query('TABLE doubled'), 20 * $round, '... and the views are fresh');
	$move->is_at_rest('... and there is a way back');
}

done_testing();
