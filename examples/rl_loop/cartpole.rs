//! The task: keep a pole upright on a cart by pushing the cart left or right.

pub const STEPS_LIMIT: usize = 500;

/// The cart's position and speed, and the pole's angle and its rate.
pub type State = [f32; 4];

/// A small generator of random numbers.
pub struct Random(pub u64);

impl Random {
    /// Uniform between 0 and 1.
    pub fn next(&mut self) -> f32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed >> 40) as f32 / (1 << 24) as f32
    }
}

pub fn start(random: &mut Random) -> State {
    [(); 4].map(|()| random.next() * 0.1 - 0.05)
}

/// The state 20 ms later, unless the pole has fallen or the cart has left its track.
pub fn step([x, speed, angle, rate]: State, push_right: bool) -> Option<State> {
    const MASS_KG: f32 = 1.1;
    const POLE_KG: f32 = 0.1;
    const HALF_POLE_M: f32 = 0.5;
    const SECONDS: f32 = 0.02;

    let (force, (sin, cos)) = (if push_right { 10.0 } else { -10.0 }, angle.sin_cos());
    let push = (force + POLE_KG * HALF_POLE_M * rate * rate * sin) / MASS_KG;
    let turn =
        (9.8 * sin - cos * push) / (HALF_POLE_M * (4.0 / 3.0 - POLE_KG * cos * cos / MASS_KG));
    let gain = push - POLE_KG * HALF_POLE_M * turn * cos / MASS_KG;
    let next = [
        x + SECONDS * speed,
        speed + SECONDS * gain,
        angle + SECONDS * rate,
        rate + SECONDS * turn,
    ];
    (next[0].abs() < 2.4 && next[2].abs() < 12f32.to_radians()).then_some(next)
}
