-- The database that the manual's examples speak of.  The role app owns it all.

GRANT CREATE ON SCHEMA public TO app;
CREATE SCHEMA sales AUTHORIZATION app;
SET ROLE app;

CREATE TABLE address (address_id int PRIMARY KEY, street text);
CREATE TABLE film (film_id int PRIMARY KEY, title text);
CREATE TABLE customer (
    customer_id serial PRIMARY KEY,
    store_id int NOT NULL,
    name text NOT NULL,
    email text UNIQUE,
    phone text,
    address_id int REFERENCES address);
CREATE TABLE inventory (inventory_id int PRIMARY KEY, store_id int NOT NULL,
  film_id int REFERENCES film);
CREATE TABLE rental (rental_id serial PRIMARY KEY, customer_id int REFERENCES customer,
  film_id int REFERENCES film);
CREATE TABLE payment (payment_id serial PRIMARY KEY, rental_id int REFERENCES rental,
  amount numeric, card_number text);
CREATE TABLE price (price_id int PRIMARY KEY, store_id int, amount numeric);
CREATE TABLE notice (notice_id int PRIMARY KEY, region text);
CREATE TABLE ticket (ticket_id int PRIMARY KEY);
CREATE TABLE orders (order_id serial PRIMARY KEY, total numeric);
CREATE TABLE sales.target (month int PRIMARY KEY, total numeric);
CREATE TABLE audit_log (entry text);

CREATE FUNCTION ticket_stores(ticket) RETURNS text[]
  LANGUAGE sql IMMUTABLE AS 'SELECT ARRAY[(1 + $1.ticket_id % 2)::text]';

INSERT INTO address SELECT n, n || ' High Street' FROM generate_series(1, 30) n;
INSERT INTO film SELECT n, 'Film ' || n FROM generate_series(1, 10) n;
INSERT INTO customer (store_id, name, email, phone, address_id)
SELECT 1 + n % 3, 'Name ' || n, n || '@private.example', '555-01' || n, n
  FROM generate_series(1, 30) n;
INSERT INTO inventory SELECT n, 1 + n % 3, 1 + n % 10 FROM generate_series(1, 12) n;
INSERT INTO rental (customer_id, film_id) SELECT 1 + n % 30, 1 + n % 10
  FROM generate_series(1, 90) n;
INSERT INTO payment (rental_id, amount, card_number) SELECT n, 2.99, '4000-' || n
  FROM generate_series(1, 90) n;
INSERT INTO price SELECT n, n % 3, n FROM generate_series(1, 9) n;
INSERT INTO notice VALUES (1, NULL), (2, 'north'), (3, 'south');
INSERT INTO ticket SELECT generate_series(1, 6);
INSERT INTO orders (total) SELECT generate_series(1, 100);
INSERT INTO sales.target SELECT n, 1000 FROM generate_series(1, 12) n;
INSERT INTO audit_log VALUES ('opened');

RESET ROLE;
