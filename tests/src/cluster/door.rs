//! How clients on the test's loopback reach into a cluster, with no route to it.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use coppice_test_servers::{LOOPBACK, free_address};

use super::Namespace;

/// A load balancer: each connection goes to the next of some machines that accepts it.
pub struct Door {
    pub address: SocketAddr,
    closed: Arc<AtomicBool>,
}

impl Door {
    /// Without a `target`, it leads to its own address on those machines.
    pub(super) fn open(machines: Vec<Namespace>, target: Option<SocketAddr>) -> Self {
        let listener = TcpListener::bind(free_address(LOOPBACK)).expect("opening a door");
        let address = listener.local_addr().expect("a bound address");
        let (target, closed) = (target.unwrap_or(address), Arc::new(AtomicBool::new(false)));
        let door = Self { address, closed: closed.clone() };
        thread::spawn(move || {
            let mut turns = machines.iter().cycle();
            let clients = listener.incoming().take_while(|_| !closed.load(Ordering::Relaxed));
            for client in clients.flatten() {
                let connect =
                    |machine: &Namespace| machine.inside(|| TcpStream::connect(target)).ok();
                if let Some(server) = turns.by_ref().take(machines.len()).find_map(connect) {
                    let (client, server) = (Arc::new(client), Arc::new(server));
                    pour(client.clone(), server.clone());
                    pour(server, client);
                }
            }
        });
        door
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::Relaxed);
        // Wakes its thread.
        let _ = TcpStream::connect(self.address);
    }
}

fn pour(from: Arc<TcpStream>, to: Arc<TcpStream>) {
    let _ = to.set_nodelay(true);
    thread::spawn(move || match io::copy(&mut &*from, &mut &*to) {
        Ok(_) => drop(to.shutdown(Shutdown::Write)),
        Err(_) => drop([from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both)]),
    });
}
