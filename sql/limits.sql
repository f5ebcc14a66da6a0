-- Test that input past a limit is refused.  These are the limits that no other test reaches.
CREATE EXTENSION pg_tandem;

SELECT tandem.add_node('new', 'host=/nowhere dbname=shop');

-- Records without a slot are enough for a stream and its destinations.
INSERT INTO tandem.stream (owner, name, source, home, full_identity, ready)
SELECT oid, 's', 'local', home, false, true FROM tandem.home, pg_roles WHERE rolname = current_user;
INSERT INTO tandem.capture (stream_id, slot, is_clone) SELECT stream_id, 'none', false
	FROM tandem.stream;
INSERT INTO tandem.destination (stream_id, target, capture_id, owners, workers, state)
SELECT stream_id, 'node ' || n, capture_id, true, 1, 'paused'
	FROM tandem.capture, generate_series(1, 100) n;

SELECT tandem.add_destination('s', 'new');
SELECT tandem.set_batching('s', max_changes => 1000001);
SELECT tandem.set_batching('s', max_bytes => '1025 MB');
SELECT tandem.on_error('s', 'retry', max_retries => 1000001);

DELETE FROM tandem.destination;
DELETE FROM tandem.stream;

CREATE TABLE limited (id int PRIMARY KEY);
SELECT tandem.route_by_filter('g', '{limited}', 'true' || repeat(' AND :name <> ''''', 101));
DROP TABLE limited;

SELECT tandem.drop_node('new');
DROP EXTENSION pg_tandem;
